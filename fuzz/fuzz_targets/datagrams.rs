//! See [`vhca_fuzz::datagrams`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| vhca_fuzz::datagrams(input));
