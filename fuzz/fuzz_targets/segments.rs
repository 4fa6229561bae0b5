//! See [`vhca_fuzz::segments`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| vhca_fuzz::segments(input));
