//! Where ranks are: groups within groups, such as hosts and their NUMA nodes.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::{error, fmt};

use crate::{Collective, Rank};

/// A scan takes two scratch buffers a level, and a schedule counts them in a byte.
const MAX_LEVELS: usize = 100;

/// The groups of a communicator's ranks. They may be unequal, and a group's ranks need not be neighbours.
///
/// *Level* 0 joins the outermost groups, level 1 joins the parts of one such group, and so on down to single ranks.
/// It takes a few words a rank, so a communicator builds it once.
#[derive(Debug, PartialEq)]
pub struct Layout {
    groups: Tree,
    /// The same with every group cut into runs of consecutive ranks, unless that changes nothing.
    runs: Option<Tree>,
}

/// Why labels do not make a [`Layout`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BadLayout(String);

/// Nested groups. Ranks have *places*, numbered so that every group is a range of them.
#[derive(Debug, PartialEq)]
pub(crate) struct Tree {
    /// The levels that join anything, outermost first.
    pub tiers: Vec<Tier>,
    places: Vec<u32>,
    /// All ranks by place, as a single column.
    pub plain: Columns,
    /// As many columns as the smallest groups allow.
    pub columns: Columns,
}

/// The groups of one level. Their *children* are the groups of the next tier, or at the last tier places.
#[derive(Debug, PartialEq)]
pub(crate) struct Tier {
    pub level: usize,
    /// The first place of each group, and the end of the last.
    starts: Vec<u32>,
    /// The first child of each group, and the end of the last.
    firsts: Vec<u32>,
    /// The children of the group that has fewest, and of the one that has most.
    pub fewest: u32,
    pub most: u32,
    /// The ranks of the largest group.
    pub largest: u32,
}

/// Ranks sorted by column, and within a column by place.
///
/// A rank's column has a digit for each tier but the first: which child it is in, modulo that tier's *fan*. The
/// innermost tier's digit counts most, so the columns that one stage leaves to a rank are neighbours.
#[derive(Debug, PartialEq)]
pub(crate) struct Columns {
    pub order: Arc<[Rank]>,
    /// Where each column starts in `order`, and where the last ends.
    pub starts: Vec<u32>,
    /// For each tier, how many ways it splits a column; one for the first.
    pub fans: Vec<u32>,
}

/// Where a rank is in one tier.
#[derive(Clone, Copy)]
pub(crate) struct Position {
    pub group: u32,
    /// Which of the group's children holds the rank, from zero.
    pub child: u32,
}

impl Layout {
    /// Takes a label for each rank at each level, outermost first. Ranks share a group if their labels are equal at
    /// its level and all before it, so NUMA nodes may be numbered from zero on each host.
    ///
    /// # Errors
    ///
    /// If there are no levels, over 100, no ranks, or levels of different lengths.
    pub fn new(levels: &[&[u32]]) -> Result<Self, BadLayout> {
        if !(1..=MAX_LEVELS).contains(&levels.len()) {
            return Err(BadLayout(format!("a layout has 1 to {MAX_LEVELS} levels of labels, not {}", levels.len())));
        }
        let ranks = levels[0].len();
        if ranks == 0 || ranks > i32::MAX as usize {
            return Err(BadLayout(format!("a layout has 1 to {} ranks, not {ranks}", i32::MAX)));
        }
        if let Some(level) = levels.iter().position(|labels| labels.len() != ranks) {
            let found = levels[level].len();
            return Err(BadLayout(format!("level {level} has {found} labels, but level 0 has {ranks}")));
        }
        // A group is named after its lowest rank.
        let mut names: Vec<Vec<Rank>> = Vec::new();
        for labels in levels {
            let mut lowest = HashMap::new();
            let key = |rank: usize| (names.last().map(|outer| outer[rank]), labels[rank]);
            names.push((0..ranks).map(|rank| *lowest.entry(key(rank)).or_insert(rank as Rank)).collect());
        }
        let cut_into_runs = |names: &Vec<Rank>| {
            let runs = names.chunk_by(|a, b| a == b).scan(0, |end, run| {
                *end += run.len();
                Some(std::iter::repeat_n((*end - run.len()) as Rank, run.len()))
            });
            runs.flatten().collect::<Vec<_>>()
        };
        let runs: Vec<_> = names.iter().map(cut_into_runs).collect();
        Ok(Self { groups: Tree::new(&names), runs: (runs != names).then(|| Tree::new(&runs)) })
    }

    /// How many ranks there are.
    pub fn ranks(&self) -> u32 {
        self.groups.places.len() as u32
    }

    /// How many levels join anything. With fewer than two, every schedule is flat.
    pub fn depth(&self) -> usize {
        self.groups.tiers.len()
    }

    /// The ranks in the largest of the outermost groups.
    pub fn most_on_a_host(&self) -> u32 {
        self.groups.tiers.iter().find(|tier| tier.level > 0).map_or(1, |tier| tier.largest)
    }

    /// How many groups the outermost level that joins anything has, and how many runs of consecutive ranks those make.
    pub(crate) fn groups_and_runs(&self) -> [u32; 2] {
        let trees = [&self.groups, self.runs.as_ref().unwrap_or(&self.groups)];
        trees.map(|tree| tree.tiers.first().map_or(1, |tier| tier.most))
    }

    /// The groups that `collective` works with. A prefix must reach every run of consecutive ranks separately.
    pub(crate) fn tree(&self, collective: Collective) -> &Tree {
        let scans = matches!(collective, Collective::Scan | Collective::ExclusiveScan);
        self.runs.as_ref().filter(|_| scans).unwrap_or(&self.groups)
    }
}

impl Tree {
    fn new(names: &[Vec<Rank>]) -> Self {
        let ranks = names[0].len() as u32;
        let mut order: Vec<Rank> = (0..ranks).collect();
        names.iter().rev().for_each(|names| order.sort_by_key(|&rank| names[rank as usize]));
        let mut places = vec![0; order.len()];
        order.iter().zip(0..).for_each(|(&rank, place)| places[rank as usize] = place);

        let starts = |names: &Vec<Rank>| {
            let name = |place: u32| names[order[place as usize] as usize];
            (0..=ranks).filter(|&place| place % ranks == 0 || name(place) != name(place - 1)).collect()
        };
        let cuts: Vec<Vec<u32>> =
            [vec![0, ranks]].into_iter().chain(names.iter().map(starts)).chain([(0..=ranks).collect()]).collect();
        let joining = cuts.windows(2).enumerate().filter(|(_, pair)| pair[0].len() < pair[1].len());
        let tiers: Vec<_> = joining.map(|(level, pair)| Tier::new(level, &pair[0], &pair[1])).collect();

        let order: Arc<[Rank]> = order.into();
        let single = || Columns { order: order.clone(), starts: vec![0, ranks], fans: vec![1; tiers.len()] };
        let plain = single();
        let columns = single();
        let mut tree = Self { tiers, places, plain, columns };
        tree.deal_columns();
        tree
    }

    fn deal_columns(&mut self) {
        self.tiers.iter().zip(&mut self.columns.fans).skip(1).for_each(|(tier, fan)| *fan = tier.fewest);
        let count = self.columns.count();
        if count > 1 {
            let column = |&rank: &Rank| (self.columns.of(&self.path(rank)), rank);
            let mut dealt: Vec<_> = self.plain.order.iter().map(column).collect();
            dealt.sort_by_key(|&(column, _)| column);
            self.columns.starts = (0..=count).map(|column| dealt.partition_point(|it| it.0 < column) as u32).collect();
            self.columns.order = dealt.into_iter().map(|(_, rank)| rank).collect();
        }
    }

    pub fn ranks(&self) -> u32 {
        self.places.len() as u32
    }

    /// The rank's position in each tier.
    pub fn path(&self, rank: Rank) -> Vec<Position> {
        let mut child = self.places[rank as usize];
        let climb = |tier: &Tier| {
            let group = tier.firsts.partition_point(|&first| first <= child) - 1;
            let position = Position { group: group as u32, child: child - tier.firsts[group] };
            child = position.group;
            position
        };
        let mut path: Vec<_> = self.tiers.iter().rev().map(climb).collect();
        path.reverse();
        path
    }

    /// The first place of a group of `tier`. The group may be the one past the end, and so may the tier.
    pub fn start(&self, tier: usize, group: u32) -> u32 {
        self.tiers.get(tier).map_or(group, |tier| tier.starts[group as usize])
    }

    pub fn place(&self, rank: Rank) -> u32 {
        self.places[rank as usize]
    }

    pub fn rank_at(&self, place: u32) -> Rank {
        self.plain.order[place as usize]
    }

    /// Where in the order of `columns` the ranks of `column` from `place` on start.
    pub fn locate(&self, columns: &Columns, column: u32, place: u32) -> u32 {
        let start = columns.starts[column as usize];
        let end = columns.starts[column as usize + 1];
        let ranks = &columns.order[start as usize..end as usize];
        start + ranks.partition_point(|&rank| self.places[rank as usize] < place) as u32
    }
}

impl Tier {
    fn new(level: usize, starts: &[u32], below: &[u32]) -> Self {
        let firsts: Vec<_> = starts.iter().map(|start| below.partition_point(|it| it < start) as u32).collect();
        let extremes = |bounds: &[u32]| {
            let sizes = bounds.windows(2).map(|pair| pair[1] - pair[0]);
            sizes.fold((u32::MAX, 0), |(least, most), size| (least.min(size), most.max(size)))
        };
        let (fewest, most) = extremes(&firsts);
        let (_, largest) = extremes(starts);
        Self { level, starts: starts.into(), firsts, fewest, most, largest }
    }

    pub fn children(&self, group: u32) -> Range<u32> {
        self.firsts[group as usize]..self.firsts[group as usize + 1]
    }
}

impl Columns {
    pub fn count(&self) -> u32 {
        self.fans.iter().product()
    }

    /// How many columns lie between two neighbouring digits of `tier`.
    pub fn stride(&self, tier: usize) -> u32 {
        self.fans[..tier].iter().product()
    }

    /// The column of the rank that has this path.
    pub fn of(&self, path: &[Position]) -> u32 {
        path.iter().zip(&self.fans).rev().fold(0, |column, (position, fan)| column * fan + position.child % fan)
    }
}

impl fmt::Display for BadLayout {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

impl error::Error for BadLayout {}
