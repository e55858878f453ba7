//! `NCCL_ALGO` and `NCCL_PROTO`: entries of the form `[collective:][^]name,name`, separated by `;`.

use std::sync::Once;

use tutti_settings::{Level, Settings};

/// NCCL's names for the collectives that it lets one choose for, and Tutti's.
const COLLECTIVES: [(&str, &str); 5] = [
    ("Broadcast", "broadcast"),
    ("Reduce", "reduce"),
    ("AllGather", "allgather"),
    ("ReduceScatter", "reduce_scatter"),
    ("AllReduce", "allreduce"),
];

const ALGORITHMS: [&str; 7] = ["Tree", "Ring", "CollnetDirect", "CollnetChain", "NVLS", "NVLSTree", "PAT"];

/// For each of [`COLLECTIVES`], those of NCCL's algorithms that have a like one here.
const COUNTERPARTS: [[(&str, &str); 2]; 5] = [
    [("Ring", "chain"), ("Tree", "double_binary_tree")],
    [("Ring", "chain"), ("Tree", "double_binary_tree")],
    [("Ring", "ring"), ("PAT", "bruck")],
    [("Ring", "ring"), ("PAT", "rabenseifner")],
    [("Ring", "ring"), ("Tree", "double_binary_tree")],
];

/// The names that are allowed: in general, and for those of [`COLLECTIVES`] that have an entry.
struct Choices {
    general: Vec<&'static str>,
    special: [Option<Vec<&'static str>>; 5],
}

fn place(name: &str, names: &[&str]) -> Result<usize, String> {
    let found = names.iter().position(|known| known.eq_ignore_ascii_case(name.trim()));
    found.ok_or_else(|| format!("{name:?} is not one of {}", names.join(", ")))
}

fn parse(text: &str, names: &[&'static str]) -> Result<Choices, String> {
    let allowed = |list: &str| {
        let (excludes, list) = list.trim().strip_prefix('^').map_or((false, list), |rest| (true, rest));
        let listed = list.split(',').filter(|name| !name.trim().is_empty()).map(|name| place(name, names));
        let listed = listed.collect::<Result<Vec<_>, _>>()?;
        let allowed: Vec<_> =
            (0..names.len()).filter(|at| listed.contains(at) != excludes).map(|at| names[at]).collect();
        if allowed.is_empty() { Err("it leaves nothing to choose from".to_owned()) } else { Ok(allowed) }
    };
    let mut choices = Choices { general: names.to_vec(), special: Default::default() };
    for (at, entry) in text.split(';').filter(|entry| !entry.trim().is_empty()).enumerate() {
        match entry.split_once(':') {
            Some((name, list)) => choices.special[place(name, &COLLECTIVES.map(|it| it.0))?] = Some(allowed(list)?),
            None if at == 0 => choices.general = allowed(entry)?,
            None => return Err("only the first entry may leave out the collective".into()),
        }
    }
    Ok(choices)
}

/// The value of `gpu_protocol`.
pub fn protocols(text: &str) -> Result<String, String> {
    let Choices { general, special } = parse(text, &["LL", "LL128", "Simple"])?;
    let pairs =
        COLLECTIVES.iter().zip(special).filter_map(|((_, own), list)| Some(format!("{own}:{}", list?.join("+"))));
    Ok(Vec::from_iter(pairs.chain([general.join("+")])).join(","))
}

/// The value of `gpu_algorithm`. Where a choice is left, or Tutti has none of those listed, the cost model chooses.
pub fn algorithms(text: &str, settings: &Settings) -> Result<String, String> {
    static WARNED: Once = Once::new();
    let Choices { general, special } = parse(text, &ALGORITHMS)?;
    let mut lacks_some = !COUNTERPARTS.as_flattened().iter().any(|(name, _)| general.contains(name));
    let mut pairs = vec!["auto".to_owned()];
    for (((_, own), counterparts), special) in COLLECTIVES.iter().zip(COUNTERPARTS).zip(special) {
        match counterparts
            .map(|(name, algorithm)| special.as_ref().unwrap_or(&general).contains(&name).then_some(algorithm))
        {
            [Some(only), None] | [None, Some(only)] => pairs.push(format!("{own}:{only}")),
            [None, None] => lacks_some |= special.is_some(),
            [Some(_), Some(_)] => {}
        }
    }
    if lacks_some {
        let instead = "of NCCL's algorithms Tutti has Ring, Tree and PAT, and chooses by itself in place of the others";
        WARNED.call_once(|| settings.log(Level::Warn, format_args!("NCCL_ALGO is {text:?}; {instead}")));
    }
    Ok(pairs.join(","))
}
