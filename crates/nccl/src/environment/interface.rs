//! `NCCL_SOCKET_IFNAME`.

use super::filter::Filter;

/// The first interface that the list admits.
///
/// Such a list offers alternatives and matches differently on each host, so it cannot name rails.
pub fn choose(text: &str) -> Result<String, String> {
    let filter = Filter::new(text);
    let mut all = if_addrs::get_if_addrs().map_err(|cause| format!("cannot list the network interfaces: {cause}"))?;
    all.retain(|it| it.is_oper_up() && !(it.ip().is_ipv6() && it.is_link_local()));
    let admitted = all.iter().filter(|it| filter.admits(&it.name, None));
    admitted.min_by_key(|it| (filter.place(&it.name, None), it.is_loopback())).map(|it| it.name.clone()).ok_or_else(
        || {
            let names: std::collections::BTreeSet<_> = all.iter().map(|it| it.name.as_str()).collect();
            format!("it admits none of this host's interfaces, which are {}", Vec::from_iter(names).join(", "))
        },
    )
}
