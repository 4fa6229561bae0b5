//! Puts the guest's sources and data into the binary, so that it runs outside a checkout.

use std::{env, fmt::Write, fs, path::Path};

use walkdir::{DirEntry, WalkDir};

const FOLDERS: [&str; 5] = ["LICENSES", "abi/src", "driver", "qemu-config", "userspace-lib"];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let top = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("..").canonicalize()?;
    // Editors keep their locks and swap files under names with a dot.
    let is_visible = |entry: &DirEntry| !entry.file_name().as_encoded_bytes().starts_with(b".");
    let mut list = String::from("&[");
    for folder in FOLDERS {
        println!("cargo::rerun-if-changed=../{folder}");
        for entry in
            WalkDir::new(top.join(folder)).sort_by_file_name().into_iter().filter_entry(is_visible)
        {
            let entry = entry?;
            let file = entry.path();
            if !entry.file_type().is_dir() {
                write!(list, "({:?}, include_bytes!({file:?})),", file.strip_prefix(&top)?)?;
            }
        }
    }
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("assets.rs"), list + "]")?)
}
