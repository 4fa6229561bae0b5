//! Names the shared library by the version of its interface, which never changes.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libvhca.so.1");
}
