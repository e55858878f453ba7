//! Makes instructions of statements.
//!
//! Nothing recurses, so no stack is needed: each function has registers of its own, for its parameters and its return
//! address too.

use std::collections::HashMap;

use super::arithmetic::{self, Arithmetic, Kind, Type};
use super::syntax::{Function, Parameter, Statement, Text, list};
use super::{
    ARGUMENT_WINDOW, Access, BLOCK_COUNT, BLOCK_INDEX, Entry, Instruction, Module, Operation, Order, Register,
    SHARED_WINDOW, Scope, Source, THREAD_INDEX, registers,
};

/// The name of the kernel's dynamic shared memory.
const SHARED_MEMORY: &str = "memory";

/// What a caller needs of a function.
struct Callee {
    start: usize,
    return_address: Register,
    /// A register for every eight bytes of each.
    parameters: Vec<Vec<Register>>,
    result: Vec<Register>,
}

/// What outlasts a function.
struct Linker<'a> {
    module: Module,
    callees: HashMap<&'a str, Callee>,
    fences: usize,
    dropped_fence: Option<usize>,
}

/// One function in the making. Its registers are numbered from `module.registers` on until they are packed.
struct Decoder<'a, 'l> {
    linker: &'l mut Linker<'a>,
    function: &'a Function<'a>,
    return_address: Register,
    /// By name, and by word for a parameter.
    registers: HashMap<(&'a str, usize), Register>,
    virtual_registers: Register,
    labels: HashMap<&'a str, usize>,
    /// The jumps whose targets have yet to be filled in.
    jumps: Vec<(usize, &'a str)>,
    guard: Option<(Register, bool)>,
    line: usize,
}

pub fn module<'a>(functions: &'a [Function<'a>], dropped_fence: Option<usize>) -> Result<Module, String> {
    let module = Module { code: Vec::new(), registers: BLOCK_COUNT as usize + 1, entries: HashMap::new() };
    let mut linker = Linker { module, callees: HashMap::new(), fences: 0, dropped_fence };
    for function in functions {
        linker.add(function)?;
    }
    Ok(linker.module)
}

impl<'a> Linker<'a> {
    fn fixed_register(&mut self) -> Register {
        self.module.registers += 1;
        self.module.registers as Register - 1
    }

    fn add(&mut self, function: &'a Function<'a>) -> Result<(), String> {
        let start = self.module.code.len();
        let return_address = self.fixed_register();
        let mut registers = HashMap::new();
        let mut fix = |parameter: &Parameter<'a>| {
            let words = Vec::from_iter((0..parameter.bytes.div_ceil(8)).map(|_| self.fixed_register()));
            registers.extend(words.iter().enumerate().map(|(word, &register)| ((parameter.name, word), register)));
            words
        };
        if function.is_kernel {
            let argument_bytes = function.parameters.iter().map(|parameter| parameter.bytes).sum();
            let entry = Entry { start, argument_bytes, max_threads: function.max_threads.unwrap_or(1024) };
            self.module.entries.insert(function.name.into(), entry);
        } else {
            let parameters = function.parameters.iter().map(&mut fix).collect();
            let result = function.result.as_ref().map(fix).unwrap_or_default();
            self.callees.insert(function.name, Callee { start, return_address, parameters, result });
        }

        let mut decoder = Decoder {
            linker: self,
            function,
            return_address,
            registers,
            virtual_registers: 0,
            labels: HashMap::new(),
            jumps: Vec::new(),
            guard: None,
            line: 0,
        };
        decoder.body()?;
        let virtual_registers = decoder.virtual_registers as usize;
        let first = self.module.registers as Register;
        self.module.registers += registers::pack(&mut self.module.code[start..], start, first, virtual_registers);
        Ok(())
    }

    /// Counts a fence or acquire, and says whether it stays.
    fn keeps_fence(&mut self) -> bool {
        self.fences += 1;
        self.dropped_fence != Some(self.fences - 1)
    }
}

fn constant(text: &str) -> Option<u64> {
    match ["0x", "0f", "0d"].into_iter().find_map(|prefix| text.strip_prefix(prefix)) {
        Some(digits) => u64::from_str_radix(digits.trim_end_matches('U'), 16).ok(),
        None => text.trim_end_matches('U').parse::<i128>().ok().map(|value| value as u64),
    }
}

/// The items of `{a, b}` or `(a, b)`, or the lone operand.
fn items(operand: &str) -> Vec<&str> {
    list(operand.trim_matches(['{', '}', '(', ')']))
}

/// The base and offset of `[base+offset]`.
fn address(operand: &str) -> Option<(&str, u64)> {
    let inner = operand.strip_prefix('[')?.strip_suffix(']')?;
    let (base, offset) = inner.split_once('+').unwrap_or((inner, "0"));
    Some((base, constant(offset)?))
}

impl<'a> Decoder<'a, '_> {
    fn body(&mut self) -> Result<(), String> {
        for statement in &self.function.body {
            match statement {
                Statement::Label(name) => drop(self.labels.insert(name, self.linker.module.code.len())),
                Statement::Instruction(text) => self.instruction(text).ok_or_else(|| {
                    format!("line {}: unknown instruction `{} {}`", text.line, text.name, text.operands.join(", "))
                })?,
            }
        }
        for &(at, label) in &self.jumps {
            let target = self.labels.get(label).ok_or_else(|| format!("there is no label {label}"))?;
            self.linker.module.code[at].operation = Operation::Jump(*target);
        }
        Ok(())
    }

    fn word(&mut self, name: &'a str, word: usize) -> Register {
        *self.registers.entry((name, word)).or_insert_with(|| {
            self.virtual_registers += 1;
            self.linker.module.registers as Register + self.virtual_registers - 1
        })
    }

    fn register(&mut self, name: &'a str) -> Register {
        self.word(name, 0)
    }

    fn is_argument(&self, name: &str) -> bool {
        self.function.is_kernel && self.function.parameters.first().is_some_and(|first| first.name == name)
    }

    /// A name that nothing has written is unknown, unless it is a register that a later line of a loop writes.
    fn source(&mut self, text: &'a str) -> Option<Source> {
        let is_register = text.starts_with('%') && text.ends_with(|last: char| last.is_ascii_digit());
        Some(match text {
            "%tid.x" => Source::Register(THREAD_INDEX),
            "%ctaid.x" => Source::Register(BLOCK_INDEX),
            "%nctaid.x" => Source::Register(BLOCK_COUNT),
            _ if text == SHARED_MEMORY || self.is_argument(text) => Source::Constant(0),
            _ if is_register || self.registers.contains_key(&(text, 0)) => Source::Register(self.register(text)),
            _ => Source::Constant(constant(text)?),
        })
    }

    fn sources(&mut self, texts: &[&'a str]) -> Option<Vec<Source>> {
        texts.iter().map(|text| self.source(text)).collect()
    }

    fn emit(&mut self, operation: Operation, destinations: Vec<Register>, sources: Vec<Source>) {
        self.linker.module.code.push(Instruction {
            operation,
            guard: self.guard,
            sources,
            destinations,
            line: self.line,
        });
    }

    fn compute(&mut self, arithmetic: Box<dyn Arithmetic>, destination: Register, sources: Vec<Source>) {
        self.emit(Operation::Compute(arithmetic), vec![destination], sources);
    }

    /// Emits an operation whose first `results` operands are written.
    fn plain(&mut self, operation: Operation, results: usize, operands: &[&'a str]) -> Option<()> {
        let (results, sources) = operands.split_at_checked(results)?;
        let sources = self.sources(sources)?;
        let destinations = results.iter().flat_map(|it| it.split('|')).map(|name| self.register(name)).collect();
        self.emit(operation, destinations, sources);
        Some(())
    }

    /// Returns nothing if it is unknown.
    fn instruction(&mut self, text: &'a Text<'a>) -> Option<()> {
        self.line = text.line;
        self.guard = text.guard.map(|name| (self.register(name.trim_start_matches('!')), !name.starts_with('!')));
        let parts = Vec::from_iter(text.name.split('.'));
        let operands = &text.operands[..];
        let (operation, results) = match (&parts[..], operands) {
            (["ld", modifiers @ ..], &[values, place]) => return self.access(true, modifiers, place, values),
            (["st", modifiers @ ..], &[place, values]) => return self.access(false, modifiers, place, values),
            (["atom", "add", "u32"] | ["atom", "global", "add", "u32"], &[old, place, amount]) => {
                let (base, offset) = address(place)?;
                let access = Access { offset, element: Type::named("u32")?, order: Order::Relaxed };
                return self.plain(Operation::AtomicAdd(access), 1, &[old, base, amount]);
            }
            (["mov", bits], &[to, from]) if to.starts_with('{') || from.starts_with('{') => {
                return self.move_parts(Type::named(bits)?, &items(to), &items(from));
            }
            (["call", "uni"], _) if self.guard.is_none() => return self.call(operands),
            (["bra"] | ["bra", "uni"], &[label]) => {
                self.jumps.push((self.linker.module.code.len(), label));
                return self.plain(Operation::Jump(0), 0, &[]);
            }
            (["ret"], []) if !self.function.is_kernel => {
                self.emit(Operation::Return, vec![], vec![Source::Register(self.return_address)]);
                return Some(());
            }
            (["ret"], []) => (Operation::Exit, 0),
            (["fence", "acq_rel", "gpu" | "sys"], []) if !self.linker.keeps_fence() => return Some(()),
            (["fence", "acq_rel", "gpu"], []) => (Operation::Fence(Scope::Gpu), 0),
            (["fence", "acq_rel", "sys"], []) => (Operation::Fence(Scope::System), 0),
            (["trap"], []) => (Operation::Trap, 0),
            (["nanosleep", "u32"], [_]) => (Operation::Sleep, 0),
            (["bar", "warp", "sync"], [_]) => (Operation::SyncWarp, 0),
            (["vote", "sync", "any", "pred"], [_, _, _]) => (Operation::Vote { is_ballot: false }, 1),
            (["vote", "sync", "ballot", "b32"], [_, _, _]) => (Operation::Vote { is_ballot: true }, 1),
            (["shfl", "sync", "idx", "b32"], [_, _, _, _, _]) => (Operation::Shuffle { is_butterfly: false }, 1),
            (["shfl", "sync", "bfly", "b32"], [_, _, _, _, _]) => (Operation::Shuffle { is_butterfly: true }, 1),
            (["barrier", "sync"], [_, _]) => (Operation::Barrier { waits: true }, 0),
            (["barrier", "arrive"], [_, _]) => (Operation::Barrier { waits: false }, 0),
            (["barrier", "red", "or", "pred"], [_, _, _, _]) => (Operation::Barrier { waits: true }, 1),
            (["cvta", "to", "global", "u64"], [_, _]) => (Operation::Compute(arithmetic::copy()), 1),
            (["cvta", "shared", "u64"], [_, _]) => (Operation::Compute(arithmetic::plus(SHARED_WINDOW)), 1),
            (["cvta", "param", "u64"], [_, _]) => (Operation::Compute(arithmetic::plus(ARGUMENT_WINDOW)), 1),
            (_, [result, ..]) if operands.len() <= 5 && !result.contains('|') => {
                (Operation::Compute(arithmetic::named(&parts)?), 1)
            }
            _ => return None,
        };
        self.plain(operation, results, operands)
    }

    /// Joins several registers into one, or splits one.
    fn move_parts(&mut self, whole: Type, to: &[&'a str], from: &[&'a str]) -> Option<()> {
        let sources = self.sources(from)?;
        let part = Type { kind: Kind::Unsigned, bits: whole.bits / to.len().max(from.len()) as u32 };
        for (index, name) in (0..).zip(to) {
            let destination = self.register(name);
            let arithmetic = match to {
                [_] => arithmetic::join(part.bits),
                _ => arithmetic::extract(part, index * part.bits),
            };
            self.compute(arithmetic, destination, sources.clone());
        }
        Some(())
    }

    fn access(&mut self, is_load: bool, modifiers: &[&str], place: &'a str, values: &'a str) -> Option<()> {
        let (element, mut modifiers) = modifiers.split_last()?;
        let element = Type::named(element)?;
        if let [rest @ .., "v2" | "v4"] = modifiers {
            modifiers = rest;
        }
        let (base, offset) = address(place)?;
        let values = items(values);
        let (window, order) = match modifiers {
            ["param"] if !base.starts_with('%') && !self.is_argument(base) => {
                return self.access_parameter(is_load, element, base, offset as usize, &values);
            }
            ["param"] if is_load && self.function.is_kernel => (ARGUMENT_WINDOW, Order::Weak),
            [] | ["global"] => (0, Order::Weak),
            ["shared"] => (SHARED_WINDOW, Order::Weak),
            ["volatile"] | ["relaxed", "sys"] => (0, Order::Relaxed),
            ["acquire", "sys"] if is_load => {
                (0, if self.linker.keeps_fence() { Order::Acquire } else { Order::Relaxed })
            }
            _ => return None,
        };
        let access = Access { offset: offset.wrapping_add(window), element, order };
        if is_load {
            self.plain(Operation::Load(access), values.len(), &[&values[..], &[base]].concat())
        } else {
            self.plain(Operation::Store(access), 0, &[&[base], &values[..]].concat())
        }
    }

    /// A function's parameter is a few registers, so an access is to a field of one.
    fn access_parameter(
        &mut self,
        is_load: bool,
        element: Type,
        name: &'a str,
        offset: usize,
        values: &[&'a str],
    ) -> Option<()> {
        for (index, value) in values.iter().enumerate() {
            let byte = offset + index * element.bytes();
            let word = self.word(name, byte / 8);
            let shift = byte as u32 % 8 * 8;
            if is_load {
                let destination = self.register(value);
                self.compute(arithmetic::extract(element, shift), destination, vec![Source::Register(word)]);
            } else {
                let sources = vec![Source::Register(word), self.source(value)?];
                self.compute(arithmetic::insert(element, shift), word, sources);
            }
        }
        Some(())
    }

    fn call(&mut self, operands: &[&'a str]) -> Option<()> {
        let (result, name, arguments) = match *operands {
            [name, arguments] => ("", name, arguments),
            [result, name, arguments] => (items(result).pop()?, name, arguments),
            _ => return None,
        };
        let callee = self.linker.callees.get(name)?;
        let Callee { start, return_address, .. } = *callee;
        let parameters = callee.parameters.clone();
        let returned = callee.result.clone();
        for (argument, words) in items(arguments).into_iter().zip(parameters) {
            for (word, destination) in words.into_iter().enumerate() {
                let source = Source::Register(self.word(argument, word));
                self.compute(arithmetic::copy(), destination, vec![source]);
            }
        }
        let after = self.linker.module.code.len() + 2;
        self.compute(arithmetic::copy(), return_address, vec![Source::Constant(after as u64)]);
        self.emit(Operation::Jump(start), vec![], vec![]);
        for (word, source) in returned.into_iter().enumerate() {
            let destination = self.word(result, word);
            self.compute(arithmetic::copy(), destination, vec![Source::Register(source)]);
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_not_understood_is_an_error_that_names_its_line() {
        let parse = |line| Module::parse(&format!(".entry k()\n{{\n{line};\nret;\n}}"), None).err();
        assert_eq!(parse("add.rn.f32 %f1, %f2, 0f3F800000"), None);
        for line in ["add.ftz.f32 %f1, %f2, %f3", "mov.u32 %r1, %tid.y", "ld.local.u8 %r1, [%rd1]", "membar.gl "] {
            assert_eq!(parse(line), Some(format!("line 3: unknown instruction `{line}`")));
        }
    }
}
