//! A zero-copy communication engine for HPC.
