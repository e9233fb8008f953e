//! Gives the library the name by which the builds of the C part find it.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libspinwire_ompi.so");
    // Open MPI unloads a component as soon as it declines, which the hook always does.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
