//! A step's line, such as `chunks 0-1: rank 2 (raw) + input -> scratch 0 (partial)`.

use super::header::Header;
use super::words::{List, Words};
use crate::file::limits::{Accesses, MAX_RANKS};
use crate::file::spans;
use crate::{Form, Operand, Span, Step};

const FORMS: [(&str, Form); 4] =
    [("raw", Form::Raw), ("partial", Form::Partial), ("rounded", Form::Rounded), ("final", Form::Final)];
/// Enough for a link to every rank and every buffer in memory.
const MOST_OPERANDS: usize = 2 * MAX_RANKS as usize;

pub(super) fn read(mut words: Words, header: &Header, accesses: &mut Accesses) -> Result<Step, String> {
    let read = chunks(&mut words, "`rank`, `lane`, `round`, or a step such as `chunk 0: input -> output`")?;
    if !words.sign(&[":"]) {
        return Err(words.expected("`:` after the chunks"));
    }
    let sources = operands(&mut words, header, &["+"])?;
    if !words.sign(&["->", "\u{2192}"]) {
        return Err(words.expected("`+` or `->`"));
    }
    let destinations = operands(&mut words, header, &[",", ";"])?;
    let written = if words.word("as") { Some(chunks(&mut words, "`chunk` or `chunks`")?) } else { None };
    words.finish()?;

    let count = |list: &Option<List>| list.as_ref().map_or(0, List::count);
    let most = count(&read).max(written.as_ref().map_or(0, count));
    accesses.add(most, (sources.len() + destinations.len()) as u64)?;
    let step = Step::new(span(read, header)?, sources, destinations);
    Ok(Step { onto: written.map(|list| span(list, header)).transpose()?, ..step })
}

/// Nothing stands for `no chunks`.
fn chunks(words: &mut Words, expected: &str) -> Result<Option<List>, String> {
    let mut ahead = *words;
    let has_none = ahead.word("no");
    if !(ahead.word("chunk") || ahead.word("chunks")) {
        return Err(words.expected(expected));
    }
    *words = ahead;
    (!has_none).then(|| words.list()).transpose()
}

fn span(list: Option<List>, header: &Header) -> Result<Span, String> {
    let Some(list) = list else { return Ok(Span::EMPTY) };
    let limit = header.chunk_limit();
    if let Some(chunk) = list.highest().filter(|&chunk| chunk >= limit) {
        return Err(format!("there is no chunk {chunk}; the chunks are 0 to {}", limit - 1));
    }
    let numbers = Vec::from_iter(list.numbers());
    let mut sorted = numbers.clone();
    sorted.sort_unstable();
    if let Some(pair) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
        return Err(format!("chunk {} is listed twice", pair[0]));
    }
    let irregular =
        "a step's chunks must be equally long runs at equal distances; move some to a step of another round";
    spans::fit(&numbers, header.chunks, limit).ok_or_else(|| irregular.into())
}

fn operands(words: &mut Words, header: &Header, separators: &[&str]) -> Result<Vec<Operand>, String> {
    let mut operands = Vec::new();
    if words.word("nothing") {
        return Ok(operands);
    }
    loop {
        if words.word("input") {
            operands.push(Operand::Input);
        } else if words.word("output") {
            operands.push(Operand::Output);
        } else if words.word("scratch") {
            let buffer = words.number()?;
            let buffer = u8::try_from(buffer).ok().filter(|&buffer| buffer < u8::MAX);
            let buffer = buffer.ok_or_else(|| format!("scratch buffers are numbered from 0 to {}", u8::MAX - 1))?;
            operands.push(Operand::Scratch(buffer, form(words, header)?));
        } else if words.word("rank") || words.word("ranks") {
            let peers = words.list()?;
            if let Some(peer) = peers.highest().filter(|&peer| peer >= header.ranks) {
                return Err(format!("there is no rank {peer}; the ranks are 0 to {}", header.ranks - 1));
            }
            let form = form(words, header)?;
            operands.extend(peers.numbers().take(MOST_OPERANDS + 1).map(|peer| Operand::Peer(peer, form)));
        } else {
            return Err(words.expected("`input`, `output`, `scratch`, `rank` or `nothing`"));
        }
        if operands.len() > MOST_OPERANDS {
            return Err(format!("a step has at most {MOST_OPERANDS} sources and as many destinations"));
        }
        if !words.sign(separators) || words.is_empty() {
            return Ok(operands);
        }
    }
}

/// A collective that only moves data need not name one.
fn form(words: &mut Words, header: &Header) -> Result<Form, String> {
    let mut ahead = *words;
    let is_open = ahead.sign(&["("]);
    if !is_open && !header.collective.reduces() {
        return Ok(Form::Final);
    }
    match FORMS.into_iter().find(|(name, _)| ahead.word(name)) {
        Some((_, form)) if !is_open || ahead.sign(&[")"]) => {
            *words = ahead;
            Ok(form)
        }
        _ => Err(words.expected("the data's form: `(raw)`, `(partial)`, `(rounded)` or `(final)`")),
    }
}
