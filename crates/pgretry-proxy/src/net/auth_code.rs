//! The codes with which an Authentication message starts.

pub(crate) const OK: u32 = 0;
pub(crate) const KERBEROS: u32 = 2;
pub(crate) const CLEARTEXT: u32 = 3;
pub(crate) const MD5: u32 = 5;
pub(crate) const GSS: u32 = 7;
pub(crate) const SSPI: u32 = 9;
pub(crate) const SASL: u32 = 10;
pub(crate) const SASL_CONTINUE: u32 = 11;
pub(crate) const SASL_FINAL: u32 = 12;

/// The type byte of a client's answer to any of them.
pub(crate) const PASSWORD_TAG: u8 = b'p';
