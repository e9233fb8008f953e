//! Keeps the library loaded.

fn main() {
    // Mercury unloads its plugins at exit, while their threads may still run.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
