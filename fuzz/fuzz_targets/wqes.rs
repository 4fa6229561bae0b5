//! See [`vhca_fuzz::wqes`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| vhca_fuzz::wqes(input));
