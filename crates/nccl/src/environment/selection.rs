//! `NCCL_ALGO` and `NCCL_PROTO`: entries of the form `[collective:][^]name,name`, separated by `;`.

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

/// The value of `gpu_algorithm`. Where a choice is left, the cost model makes it.
pub fn algorithms(text: &str) -> Result<String, String> {
    let Choices { general, special } = parse(text, &ALGORITHMS)?;
    if !COUNTERPARTS.as_flattened().iter().any(|(name, _)| general.contains(name)) {
        return Err("of NCCL's algorithms Tutti has Ring, Tree and PAT".into());
    }
    let mut pairs = vec!["auto".to_owned()];
    for (((collective, own), counterparts), special) in COLLECTIVES.iter().zip(COUNTERPARTS).zip(special) {
        match counterparts
            .map(|(name, algorithm)| special.as_ref().unwrap_or(&general).contains(&name).then_some(algorithm))
        {
            [Some(only), None] | [None, Some(only)] => pairs.push(format!("{own}:{only}")),
            [None, None] if special.is_some() => {
                return Err(format!("for {collective} Tutti has {} and {}", counterparts[0].0, counterparts[1].0));
            }
            _ => {}
        }
    }
    Ok(pairs.join(","))
}
