//! See [`vhca_fuzz::contexts`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| vhca_fuzz::contexts(input));
