//! See [`vhca_fuzz::commands`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| vhca_fuzz::commands(input));
