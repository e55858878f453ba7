//! Splits PTX into functions and statements, without knowing what any instruction means.

pub struct Function<'a> {
    pub name: &'a str,
    pub is_kernel: bool,
    pub result: Option<Parameter<'a>>,
    pub parameters: Vec<Parameter<'a>>,
    pub max_threads: Option<u32>,
    pub body: Vec<Statement<'a>>,
}

pub struct Parameter<'a> {
    pub name: &'a str,
    pub bytes: usize,
}

pub enum Statement<'a> {
    Label(&'a str),
    Instruction(Text<'a>),
}

/// An instruction as it is written.
pub struct Text<'a> {
    /// The predicate, perhaps after `!`.
    pub guard: Option<&'a str>,
    /// Such as `ld.relaxed.sys.u64`.
    pub name: &'a str,
    pub operands: Vec<&'a str>,
    pub line: usize,
}

/// What is left of the text.
struct Cursor<'a> {
    rest: &'a str,
    line: usize,
}

impl<'a> Cursor<'a> {
    fn take(&mut self, bytes: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(bytes);
        self.rest = rest;
        self.line += taken.matches('\n').count();
        taken
    }

    /// Takes all before the next `end`, and drops that.
    fn until(&mut self, end: char) -> Result<&'a str, String> {
        let length = self.rest.find(end).ok_or_else(|| format!("line {}: no {end:?} follows", self.line))?;
        Ok(&self.take(length + 1)[..length])
    }

    /// Steps over space and comments, and returns the next word without taking it.
    fn peek(&mut self) -> Result<&'a str, String> {
        loop {
            self.take(self.rest.len() - self.rest.trim_start().len());
            if !self.rest.starts_with("//") {
                return Ok(self.rest.split_whitespace().next().unwrap_or(""));
            }
            self.until('\n')?;
        }
    }
}

/// Splits at the commas that are outside all brackets.
pub fn list(text: &str) -> Vec<&str> {
    let mut depth = 0;
    let is_separator = |character| {
        match character {
            '(' | '{' | '[' => depth += 1,
            ')' | '}' | ']' => depth -= 1,
            _ => {}
        }
        character == ',' && depth == 0
    };
    text.split(is_separator).map(str::trim).filter(|item| !item.is_empty()).collect()
}

/// Reads `.param .b32 name` or `.param .align 8 .b8 name[16]`.
fn parameter(text: &str) -> Result<Parameter<'_>, String> {
    let read = || {
        let mut words = text.split_whitespace().rev();
        let last = words.next()?;
        let bits: usize = words.next()?.get(2..)?.parse().ok()?;
        let (name, count) = last.trim_end_matches(']').split_once('[').unwrap_or((last, "1"));
        Some(Parameter { name, bytes: bits / 8 * count.parse::<usize>().ok()? })
    };
    read().ok_or_else(|| format!("cannot read the parameter `{text}`"))
}

fn instruction(text: &str, line: usize) -> Text<'_> {
    let first_word = |text| str::split_once(text, char::is_whitespace).unwrap_or((text, ""));
    let guarded = text.strip_prefix('@').map(first_word);
    let (name, operands) = first_word(guarded.map_or(text, |(_, rest)| rest.trim_start()));
    Text { guard: guarded.map(|(guard, _)| guard), name, operands: list(operands), line }
}

/// Reads up to the brace that ends a function. Inner scopes are flattened, since they never overlap.
fn body<'a>(cursor: &mut Cursor<'a>) -> Result<Vec<Statement<'a>>, String> {
    let mut statements = Vec::new();
    let mut depth = 1;
    while depth > 0 {
        match cursor.peek()? {
            word if word.starts_with(['{', '}']) => depth += if cursor.take(1) == "{" { 1 } else { -1 },
            word if word.ends_with(':') => statements.push(Statement::Label(cursor.until(':')?)),
            ".reg" | ".param" | ".pragma" => drop(cursor.until(';')?),
            _ => {
                let line = cursor.line;
                statements.push(Statement::Instruction(instruction(cursor.until(';')?, line)));
            }
        }
    }
    Ok(statements)
}

fn function<'a>(cursor: &mut Cursor<'a>, is_kernel: bool) -> Result<Function<'a>, String> {
    let mut result = None;
    if cursor.peek()?.starts_with('(') {
        result = Some(parameter(&cursor.until(')')?[1..])?);
    }
    let name = cursor.until('(')?.trim();
    let parameters = list(cursor.until(')')?).into_iter().map(parameter).collect::<Result<_, _>>()?;
    let bounds = cursor.until('{')?.split_once(".maxntid");
    let max_threads = bounds.and_then(|(_, rest)| rest.split([',', '\n']).next()?.trim().parse().ok());
    Ok(Function { name, is_kernel, result, parameters, max_threads, body: body(cursor)? })
}

/// All functions, in the order of the text. Global variables are passed over, so that using one is an error.
pub fn functions(text: &str) -> Result<Vec<Function<'_>>, String> {
    let mut cursor = Cursor { rest: text, line: 1 };
    let mut functions = Vec::new();
    loop {
        let word = cursor.peek()?;
        cursor.take(word.len());
        match word {
            "" => return Ok(functions),
            ".visible" => {}
            ".version" | ".target" | ".address_size" | ".global" | ".extern" => drop(cursor.until('\n')?),
            ".func" | ".entry" => functions.push(function(&mut cursor, word == ".entry")?),
            _ => return Err(format!("line {}: unknown directive `{word}`", cursor.line)),
        }
    }
}
