//! `NCCL_SOCKET_IFNAME`.

/// The first interface that `[^][=]name,name` admits: `^` excludes the names, and without `=` they are prefixes.
///
/// Such a list offers alternatives and matches differently on each host, so it cannot name rails.
pub fn choose(text: &str) -> Result<String, String> {
    let (excludes, text) = text.strip_prefix('^').map_or((false, text), |rest| (true, rest));
    let (exact, text) = text.strip_prefix('=').map_or((false, text), |rest| (true, rest));
    // A name may be followed by a port, which NCCL ignores for sockets too.
    let names =
        text.split(',').filter_map(|name| name.split(':').next()).map(str::trim).filter(|name| !name.is_empty());
    let place = |own: &str| names.clone().position(|name| if exact { own == name } else { own.starts_with(name) });

    let mut all = if_addrs::get_if_addrs().map_err(|cause| format!("cannot list the network interfaces: {cause}"))?;
    all.retain(|it| it.is_oper_up() && !(it.ip().is_ipv6() && it.is_link_local()));
    let admitted = all.iter().filter(|it| place(&it.name).is_some() != excludes);
    admitted.min_by_key(|it| (place(&it.name), it.is_loopback())).map(|it| it.name.clone()).ok_or_else(|| {
        let names: std::collections::BTreeSet<_> = all.iter().map(|it| it.name.as_str()).collect();
        format!("it admits none of this host's interfaces, which are {}", Vec::from_iter(names).join(", "))
    })
}
