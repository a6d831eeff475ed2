//! The IP addresses of this process's network namespace. No file lists those of IPv4.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::io;
use std::net::IpAddr;

use super::sys::check;

/// One address of an interface.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Address {
    /// The interface's name, or the address's label if it has one.
    pub interface: String,
    pub ip: IpAddr,
}

/// The addresses of the interfaces that are up and have a link.
pub(crate) fn of_running_interfaces() -> io::Result<Vec<Address>> {
    const RUNNING: u32 = (libc::IFF_UP | libc::IFF_RUNNING) as u32;
    let mut first = std::ptr::null_mut();
    // SAFETY: the call writes one pointer, to a live local.
    check(unsafe { libc::getifaddrs(&mut first) })?;
    let mut addresses = Vec::new();
    let mut next = first;
    // SAFETY: each link of the list is null or points to an entry, until the list is freed.
    while let Some(entry) = unsafe { next.as_ref() } {
        next = entry.ifa_next;
        // SAFETY: an entry's address is null, or whole for its family.
        let ip = unsafe { ip(entry.ifa_addr) };
        if let Some(ip) = ip.filter(|_| entry.ifa_flags & RUNNING == RUNNING) {
            // SAFETY: an entry's name is a C string.
            let interface = unsafe { CStr::from_ptr(entry.ifa_name) }
                .to_string_lossy()
                .into();
            addresses.push(Address { interface, ip });
        }
    }
    // SAFETY: this is the list from getifaddrs, and nothing still points into it.
    unsafe { libc::freeifaddrs(first) };
    Ok(addresses)
}

/// # Safety
/// `address` must be null, or point to the whole structure of its family.
unsafe fn ip(address: *const libc::sockaddr) -> Option<IpAddr> {
    // SAFETY: the caller promises it.
    match i32::from(unsafe { address.as_ref() }?.sa_family) {
        libc::AF_INET => {
            // SAFETY: this is the family's structure.
            let address = unsafe { address.cast::<libc::sockaddr_in>().read_unaligned() };
            Some(address.sin_addr.s_addr.to_ne_bytes().into())
        }
        libc::AF_INET6 => {
            // SAFETY: this is the family's structure.
            let address = unsafe { address.cast::<libc::sockaddr_in6>().read_unaligned() };
            Some(address.sin6_addr.s6_addr.into())
        }
        _ => None,
    }
}
