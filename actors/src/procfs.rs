//! What the kernel says of this host's processes.

/// This host's name.
pub fn host_name() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
}

/// The parent of a process that is still there.
pub fn parent(pid: u32) -> Option<u32> {
    let status = std::fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    status.lines().find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok())
}

/// Whether a process was started with the variable `name`.
pub fn has_variable(pid: u32, name: &str) -> bool {
    let variables = std::fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
    let wanted = format!("{name}=");
    variables.split(|&byte| byte == 0).any(|variable| variable.starts_with(wanted.as_bytes()))
}
