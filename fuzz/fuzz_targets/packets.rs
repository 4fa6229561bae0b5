//! See [`vhca_fuzz::packets`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| vhca_fuzz::packets(input));
