//! See [`vhca_fuzz::tcp`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| vhca_fuzz::tcp(input));
