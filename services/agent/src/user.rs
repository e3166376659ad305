//! The sandbox's users. A static binary cannot use the C library's lookups, so this reads the files.

use std::ffi::OsString;
use std::{fs, io};

use crate::error::{Error, Reason, Result};

/// A user other than the agent's own.
#[derive(Clone, Debug)]
pub struct User {
    name: String,
    pub(crate) id: u32,
    pub(crate) group: u32,
    groups: Vec<u32>,
    home: String,
}

impl User {
    /// Looks up a name or a number. `None` stands for the agent's own user.
    pub(crate) fn find(name: &str) -> Result<Option<Self>> {
        let own = rustix::process::geteuid().as_raw();
        if name.is_empty() || name.parse() == Ok(own) {
            return Ok(None);
        }
        let [passwd, groups] = ["/etc/passwd", "/etc/group"]
            .map(|path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned());
        let Some(user) = Self::parse(name, &passwd, &groups) else {
            let message = format!("the sandbox has no user {name:?}; see its /etc/passwd");
            return Err(Error::new(Reason::InvalidArgument, message));
        };
        if own != user.id && own != 0 {
            let message = format!(
                "the sandbox's own user is not root, so nothing can run as {name:?}; name no user"
            );
            return Err(Error::new(Reason::PermissionDenied, message));
        }
        Ok(Some(user).filter(|user| user.id != own))
    }

    fn parse(wanted: &str, passwd: &str, groups: &str) -> Option<Self> {
        let mut user = passwd.lines().find_map(|line| {
            let [name, _, id, group, _, home, ..] = Vec::from_iter(line.split(':'))[..] else {
                return None;
            };
            let (is_wanted, id, group) = ([name, id].contains(&wanted), id.parse(), group.parse());
            let (name, home, groups) = (name.into(), home.into(), Vec::new());
            is_wanted.then_some(Self { name, id: id.ok()?, group: group.ok()?, groups, home })
        })?;
        let membership = |line: &str| match Vec::from_iter(line.split(':'))[..] {
            [_, _, id, members] if members.split(',').any(|it| it == user.name) => id.parse().ok(),
            _ => None,
        };
        user.groups = groups.lines().filter_map(membership).chain([user.group]).collect();
        Some(user)
    }

    pub(crate) fn variables(&self) -> [(OsString, OsString); 3] {
        [("HOME", &self.home), ("USER", &self.name), ("LOGNAME", &self.name)]
            .map(|(name, value)| (name.into(), value.into()))
    }

    /// Makes this process the user's, for good. It only makes system calls.
    pub(crate) fn assume(&self) -> io::Result<()> {
        // SAFETY: the pointer is to as many groups as the count says.
        let has_failed = unsafe {
            libc::setgroups(self.groups.len() as _, self.groups.as_ptr()) != 0
                || libc::setgid(self.group) != 0
                || libc::setuid(self.id) != 0
        };
        if has_failed { Err(io::Error::last_os_error()) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_is_found_by_name_or_number_with_all_its_groups() {
        let passwd = "broken\nroot:x:0:0::/root:/bin/sh\ndev:x:1000:100::/home/dev:/bin/sh\n";
        let groups = "sudo:x:27:other,dev\nusers:x:100:\ndevs:x:5:developer\n";
        for name in ["dev", "1000"] {
            let user = User::parse(name, passwd, groups).unwrap();
            assert_eq!((user.id, &*user.home, user.groups), (1000, "/home/dev", vec![27, 100]));
        }
        assert!(User::parse("x", passwd, groups).is_none());
    }
}
