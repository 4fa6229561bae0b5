//! See [`vhca_fuzz::fpdus`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| vhca_fuzz::fpdus(input));
