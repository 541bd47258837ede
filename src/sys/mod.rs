//! The system calls that have no safe wrapper elsewhere. All of Doorman's `unsafe` is here.

mod envelope;
pub mod mmsg;
pub mod socket;

use std::io;

/// Turns a call's -1 into the error that it set.
fn checked(returned: libc::c_int) -> io::Result<usize> {
    usize::try_from(returned).map_err(|_| io::Error::last_os_error())
}
