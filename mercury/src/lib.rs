//! `libna_plugin_spinwire.so`: spinwire as a plugin of NA, the network layer of Mercury RPC 2.4.1.
//!
//! An NA class is one guarded endpoint. Matching, protocol and transports are the engine's; this crate
//! translates calls into operations, and completions into callback records. `table` is where Mercury
//! comes in, and `traffic` is where the work is done.

mod abi;
mod addresses;
mod class;
mod contexts;
mod libna;
mod memory;
mod op;
mod reserve;
mod settings;
mod status;
mod table;
mod tag;
mod traffic;
