//! See [`vhca_fuzz::annotations`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| vhca_fuzz::annotations(input));
