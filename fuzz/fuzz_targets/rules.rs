//! See [`vhca_fuzz::rules`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| vhca_fuzz::rules(input));
