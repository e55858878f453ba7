//! Gives each value a place in its rank's memory, such that the schedules work both in place and not.

use std::collections::BTreeMap;

use super::dataflow::Dataflow;
use super::jobs::{Job, Stage};
use super::values::{Origin, Value, ValueId};
use super::xml::Shape;
use crate::{Collective, Form, Operand, Rank};

/// When a result may go straight to the output, which in place overwrites the input. Otherwise it waits in scratch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Overwriting {
    /// In the last stage that reads the input. That is right only if the write can trail the read.
    Trailing,
    /// After that stage, which is always right.
    Later,
}

/// An [`Operand`] in memory, which can be sorted.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Memory {
    Input,
    Output,
    Scratch(u8, Form),
}

#[derive(Clone, Copy)]
pub(super) struct Place {
    pub memory: Memory,
    pub chunk: u32,
}

pub(super) struct Storage {
    /// By value. Only those of inputs and of jobs' results mean anything.
    pub places: Vec<Place>,
    /// The values that are still to be copied to the output, each with its stage and its chunk there.
    pub copies: Vec<(Stage, ValueId, u32)>,
    pub scratch: u8,
    pub scratch_chunks: u32,
}

impl From<Memory> for Operand {
    fn from(memory: Memory) -> Self {
        match memory {
            Memory::Input => Self::Input,
            Memory::Output => Self::Output,
            Memory::Scratch(buffer, form) => Self::Scratch(buffer, form),
        }
    }
}

impl Storage {
    pub fn assign(dataflow: &Dataflow, jobs: &[Job], overwriting: Overwriting) -> Result<Self, String> {
        let Dataflow { shape, values, outputs } = dataflow;
        let output_chunks = BTreeMap::from_iter(outputs.iter().copied());
        let mut last_reads = vec![Stage::default(); values.len()];
        let mut last_input_reads = BTreeMap::new();
        for job in jobs {
            for &source in &job.sources {
                let Value { rank, chunk, origin, .. } = values[source];
                last_reads[source] = job.stage;
                // A step may write the very chunks that it reads.
                let is_own_write = rank == values[job.result].rank && output_chunks.contains_key(&job.result);
                if origin == Origin::Input && !is_own_write {
                    last_input_reads.insert((rank, chunk), job.stage);
                }
            }
        }

        let places = values.iter().map(|value| Place { memory: Memory::Input, chunk: value.chunk }).collect();
        let mut this = Self { places, copies: Vec::new(), scratch: 0, scratch_chunks: shape.chunks };
        let mut in_scratch = Vec::new();
        for job in jobs {
            let is_free = |chunk| match last_input_reads.get(&(values[job.result].rank, chunk)) {
                Some(&read) => read < job.stage || (read == job.stage && overwriting == Overwriting::Trailing),
                None => true,
            };
            match output_chunks.get(&job.result) {
                Some(&chunk) if is_free(chunk) => this.places[job.result] = Place { memory: Memory::Output, chunk },
                Some(&chunk) => {
                    this.copies.push((Stage::LAST, job.result, chunk));
                    in_scratch.push((job, Stage::LAST));
                }
                None => in_scratch.push((job, last_reads[job.result])),
            }
        }
        // A rank's own block is best copied while its first messages are under way.
        let stage = if overwriting == Overwriting::Trailing { Stage::FIRST } else { Stage::LAST };
        let kept = outputs.iter().filter(|&&(id, _)| values[id].origin == Origin::Input);
        this.copies.extend(kept.map(|&(id, chunk)| (stage, id, chunk)));

        if shape.collective == Collective::Alltoall {
            this.pack(dataflow, in_scratch.into_iter().map(|(job, _)| job).collect());
        } else {
            this.keep_chunk_numbers(dataflow, &in_scratch)?;
        }
        Ok(this)
    }

    /// An alltoall may renumber chunks, so one buffer holds all, with those of one message side by side.
    fn pack(&mut self, dataflow: &Dataflow, mut jobs: Vec<&Job>) {
        let values = &dataflow.values;
        let parts = dataflow.shape.parts();
        jobs.sort_by_key(|job| {
            let Value { rank, lowest, chunk, .. } = values[job.sources[0]];
            (job.stage, rank, lowest, chunk)
        });
        let mut filled = BTreeMap::<(Rank, u32), u32>::new();
        for job in jobs {
            let value = &values[job.result];
            let part = value.chunk % parts;
            let blocks = filled.entry((value.rank, part)).or_default();
            self.places[job.result] = Place { memory: Memory::Scratch(0, Form::Final), chunk: *blocks * parts + part };
            *blocks += 1;
        }
        if let Some(blocks) = filled.values().max() {
            self.scratch = 1;
            self.scratch_chunks = blocks * parts;
        }
    }

    /// Puts each result in the first buffer of its form whose chunk is free. `jobs` come with their results' last reads.
    fn keep_chunk_numbers(&mut self, dataflow: &Dataflow, jobs: &[(&Job, Stage)]) -> Result<(), String> {
        let mut forms = vec![Vec::<Form>::new(); dataflow.shape.ranks as usize];
        let mut busy_until = BTreeMap::<(Rank, u32), Vec<Stage>>::new();
        for &(job, last_read) in jobs {
            let value = &dataflow.values[job.result];
            let form = form(value, dataflow.shape);
            let forms = &mut forms[value.rank as usize];
            let busy_until = busy_until.entry((value.rank, value.chunk)).or_default();
            let is_free = |buffer: &usize| busy_until.get(*buffer).is_none_or(|&until| until < job.stage);
            let buffer = (0..forms.len()).filter(is_free).find(|&buffer| forms[buffer] == form).unwrap_or(forms.len());
            if buffer == forms.len() {
                forms.push(form);
            }
            let count = u8::try_from(forms.len());
            let count =
                count.map_err(|_| format!("rank {} would need over {} scratch buffers", value.rank, u8::MAX))?;
            busy_until.resize(busy_until.len().max(buffer + 1), Stage::default());
            busy_until[buffer] = last_read;
            self.scratch = self.scratch.max(count);
            self.places[job.result].memory = Memory::Scratch(buffer as u8, form);
        }
        Ok(())
    }
}

fn form(value: &Value, shape: Shape) -> Form {
    match value.inputs {
        inputs if inputs == shape.ranks || !shape.collective.reduces() => Form::Final,
        1 => Form::Raw,
        _ => Form::Partial,
    }
}
