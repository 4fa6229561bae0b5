//! See [`vhca_fuzz::registers`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| vhca_fuzz::registers(input));
