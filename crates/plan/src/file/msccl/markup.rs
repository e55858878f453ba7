//! XML elements and their attributes, with the lines that messages name.

use roxmltree::{Document, Node};

use crate::file::error::{BadFile, lines, quoted};

/// The parser compares each attribute of an element with all its others, and each namespace with all that enclose it.
const MAX_DEPTH: usize = 16;
const MAX_ATTRIBUTES: usize = 32;

/// Where an element starts. Its line is only counted for a message.
#[derive(Clone, Copy)]
pub(super) struct Position<'a> {
    /// All the text before it.
    before: &'a str,
}

impl Position<'_> {
    pub fn refusal(self, cause: String) -> BadFile {
        BadFile::at(lines(self.before).count() + usize::from(self.before.ends_with('\r')), cause)
    }
}

/// A parsed file.
pub(super) struct Markup<'a> {
    source: &'a str,
    /// The bytes before the document's text.
    skipped: usize,
    document: Document<'a>,
}

impl<'a> Markup<'a> {
    pub fn parse(source: &'a str) -> Result<Self, BadFile> {
        check_tags(source)?;
        // XML forbids blank lines before its declaration.
        let text = if source.trim_start().starts_with("<?") { source.trim_start() } else { source };
        let document = Document::parse(text);
        let document = document.map_err(|cause| BadFile::anywhere(format!("it is not well-formed XML: {cause}")))?;
        Ok(Self { source, skipped: source.len() - text.len(), document })
    }

    pub fn root(&self) -> Element<'_, 'a> {
        Element { markup: self, node: self.document.root_element() }
    }
}

/// Applies the limits before the parser runs. Whatever else is malformed is left to the parser.
fn check_tags(source: &str) -> Result<(), BadFile> {
    const ENCLOSED: [(&str, &str); 3] = [("<!--", "-->"), ("<![CDATA[", "]]>"), ("<?", "?>")];
    let mut depth = 0usize;
    let mut rest = source;
    while let Some(start) = rest.find('<') {
        let tag = &rest[start..];
        if let Some((opening, closing)) = ENCLOSED.iter().find(|(opening, _)| tag.starts_with(opening)) {
            rest = tag[opening.len()..].split_once(closing).map_or("", |(_, after)| after);
            continue;
        }
        let (len, attributes) = measure_tag(tag);
        if tag.starts_with("</") {
            depth = depth.saturating_sub(1);
        } else if !tag[..len].ends_with("/>") {
            depth += 1;
        }
        let position = Position { before: &source[..source.len() - tag.len()] };
        if depth > MAX_DEPTH {
            return Err(position.refusal(format!("elements are nested more than {MAX_DEPTH} deep")));
        }
        if attributes > MAX_ATTRIBUTES {
            return Err(position.refusal(format!("an element has more than {MAX_ATTRIBUTES} attributes")));
        }
        rest = &tag[len..];
    }
    Ok(())
}

/// The bytes and the attributes of the tag with which `text` starts.
fn measure_tag(text: &str) -> (usize, usize) {
    let mut attributes = 0;
    let mut quote = None;
    for (at, byte) in text.bytes().enumerate() {
        match (quote, byte) {
            (None, b'>') => return (at + 1, attributes),
            (None, b'=') => attributes += 1,
            (None, b'"' | b'\'') => quote = Some(byte),
            _ if quote == Some(byte) => quote = None,
            _ => {}
        }
    }
    (text.len(), attributes)
}

/// Names are compared without regard to letter case.
#[derive(Clone, Copy)]
pub(super) struct Element<'m, 'a> {
    markup: &'m Markup<'a>,
    node: Node<'m, 'a>,
}

impl<'m, 'a> Element<'m, 'a> {
    pub fn position(self) -> Position<'a> {
        Position { before: &self.markup.source[..self.markup.skipped + self.node.range().start] }
    }

    /// `cause` goes on from the element's name.
    pub fn refusal(self, cause: &str) -> BadFile {
        self.position().refusal(format!("<{:.40}> {cause}", self.node.tag_name().name()))
    }

    pub fn check_name(self, name: &str) -> Result<Self, BadFile> {
        if !self.node.tag_name().name().eq_ignore_ascii_case(name) {
            return Err(self.refusal(&format!("stands where MSCCL's XML has <{name}>")));
        }
        Ok(self)
    }

    /// Its children, which must all be called `name`, in the order of their attribute `key`, which must count from 0.
    pub fn numbered(self, name: &str, key: &str) -> Result<Vec<Self>, BadFile> {
        let mut children = Vec::new();
        for node in self.node.children().filter(Node::is_element) {
            let child = Self { node, ..self }.check_name(name)?;
            children.push((child.number(key)?, child));
        }
        children.sort_by_key(|(number, _)| *number);
        match (0..).zip(&children).find(|(expected, (number, _))| number != expected) {
            Some((expected, (number, child))) if *number < expected => {
                Err(child.refusal(&format!("is the second with {key}=\"{number}\"")))
            }
            Some((expected, _)) => Err(self.refusal(&format!("has no <{name}> with {key}=\"{expected}\""))),
            None => Ok(children.into_iter().map(|(_, child)| child).collect()),
        }
    }

    fn find(self, name: &str) -> Option<&'m str> {
        let mut attributes = self.node.attributes();
        attributes.find(|attribute| attribute.name().eq_ignore_ascii_case(name)).map(|found| found.value().trim())
    }

    pub fn text(self, name: &str) -> Result<&'m str, BadFile> {
        self.find(name).ok_or_else(|| self.refusal(&format!("lacks the attribute `{name}`")))
    }

    /// The refusal of an attribute's value.
    pub fn bad_value(self, name: &str, wanted: &str) -> BadFile {
        self.refusal(&format!("has {name}={}, but needs {wanted}", quoted(self.find(name).unwrap_or_default())))
    }

    pub fn number(self, name: &str) -> Result<u32, BadFile> {
        self.text(name)?.parse().map_err(|_| self.bad_value(name, "a whole number from 0"))
    }

    /// Nothing if the attribute is -1 or missing.
    pub fn optional_number(self, name: &str) -> Result<Option<u32>, BadFile> {
        self.find(name).filter(|&text| text != "-1").map(|_| self.number(name)).transpose()
    }

    pub fn choice<T: Copy>(self, name: &str, choices: &[(&str, T)]) -> Result<T, BadFile> {
        let text = self.text(name)?;
        let found = choices.iter().find(|(spelling, _)| spelling.eq_ignore_ascii_case(text));
        found.map(|&(_, value)| value).ok_or_else(|| {
            let spellings = Vec::from_iter(choices.iter().map(|(spelling, _)| *spelling));
            self.bad_value(name, &format!("one of {}", spellings.join(", ")))
        })
    }
}
