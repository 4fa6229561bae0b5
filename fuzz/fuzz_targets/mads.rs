//! See [`vhca_fuzz::mads`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| vhca_fuzz::mads(input));
