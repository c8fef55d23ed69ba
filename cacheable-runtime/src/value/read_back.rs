//! The rule that a hit gives what the miss gave: a value is stored only in bytes that decode to the same value, and an
//! entry is used only if the reader's type has the fields that the writer's had.

use std::any::Any;
use std::fmt::{self, Debug};
use std::marker::PhantomData;

use foldhash::{HashMap, HashMapExt, HashSet, HashSetExt};

use super::decoder::{UnwrittenField, WrittenFields};
use super::digest::{FieldNames, Structure, WriteDebug, print_alike};
use super::encoding::{catch_panic, run};
use super::{Codec, Encoding, Erased, Limit, MAX_VALUE_BYTES, Survey, ValueType, Written};
use crate::base::BoxError;

const USUAL_FIELDS: usize = 14;

type Equals = fn(&dyn Any, &dyn Any) -> bool;

/// The traits for comparing values that the attribute could see on their type.
#[derive(Clone, Copy, Default)]
pub struct Comparison {
    equals: Option<Equals>,
    write_debug: Option<WriteDebug>,
}

/// A value that is about to be stored.
pub(crate) struct Candidate<'a> {
    pub value: &'a Erased,
    pub survey: Survey,
    pub comparison: Comparison,
    /// A difference is accepted.
    pub is_lossy: bool,
}

pub(crate) struct Encoded {
    pub encoding: Encoding,
    pub bytes: Vec<u8>,
    /// What a hit will give.
    pub decoded: Erased,
    /// The hash of its field names, if the type's fingerprint leaves some out.
    pub field_names: Option<u32>,
}

impl ValueType {
    /// Encodes a value so that it reads back the same, or says why it cannot.
    pub fn encode_faithfully(&self, candidate: &Candidate<'_>, codec: Codec) -> Result<Encoded, BoxError> {
        if candidate.survey.least_encoded_bytes > MAX_VALUE_BYTES {
            return Err(Limit::Size.into());
        }
        let is_complete = (self.fingerprint)().is_complete;
        // Under `flatten`, `tag` and `untagged`, serde reads every format as a human-readable one. The fingerprint is
        // incomplete there. JSON is there for types such as `RawValue`.
        let encodings: &[Encoding] = match codec {
            Codec::MessagePack if !is_complete => {
                &[Encoding::MessagePack, Encoding::Json, Encoding::ReadableMessagePack]
            }
            _ => &[codec.into()],
        };
        let attempt = |encoding, check| {
            run(candidate.survey.depth, || self.encode_checked(candidate, encoding, check, is_complete))
        };
        let checks: &[Check] = if candidate.is_lossy { &[Check::Structure, Check::Decodes] } else { &[Check::Same] };
        let mut first_error = None;
        for &check in checks {
            first_error = None;
            for &encoding in encodings {
                match attempt(encoding, check) {
                    Ok(encoded) => return Ok(encoded),
                    Err(error) if error.is::<Limit>() => return Err(error),
                    Err(error) => first_error = first_error.or(Some(error)),
                }
            }
        }
        Err(first_error.unwrap_or_else(|| "there is no encoding".into()))
    }

    fn encode_checked(
        &self,
        candidate: &Candidate<'_>,
        encoding: Encoding,
        check: Check,
        is_complete: bool,
    ) -> Result<Encoded, BoxError> {
        let bytes = (self.encode)(&**candidate.value, encoding)?;
        let decoded = match check {
            Check::Decodes => self.decode(encoding, &bytes, None).map_err(does_not_decode)?,
            _ => self.decode_and_compare(candidate, encoding, &bytes, check)?,
        };
        let mut names = FieldNames::default();
        if !is_complete {
            (self.walk)(&*decoded, encoding.is_human_readable(), &mut names)?;
        }
        Ok(Encoded { encoding, bytes, decoded, field_names: (!is_complete).then(|| names.hash()) })
    }

    fn decode_and_compare(
        &self,
        candidate: &Candidate<'_>,
        encoding: Encoding,
        bytes: &[u8],
        check: Check,
    ) -> Result<Erased, BoxError> {
        let Comparison { equals, write_debug } = candidate.comparison;
        let original: &dyn Any = &**candidate.value;
        let mut expected = Structure::new(equals.is_some());
        // `Debug` shows a skipped field itself, and also whether the value loses anything by it.
        let places = write_debug.is_none().then(|| HashMap::with_capacity(USUAL_FIELDS));
        expected.written =
            (check == Check::Same).then(|| WrittenFields { places, names: HashSet::with_capacity(USUAL_FIELDS) });
        (self.walk)(original, encoding.is_human_readable(), &mut expected)?;

        let (decoded, unwritten) = match self.decode(encoding, bytes, expected.written.as_ref()) {
            Err(error) if error.is::<UnwrittenField>() => (self.decode(encoding, bytes, None), Some(error)),
            decoded => (decoded, None),
        };
        let decoded = decoded.map_err(does_not_decode)?;
        let differs = |cause: &str| -> BoxError {
            let cause = unwritten.as_ref().map_or(cause.to_owned(), ToString::to_string);
            format!("it reads back as another value (`lossy = true` accepts that). The likely cause: {cause}").into()
        };

        // Even with `PartialEq`, which may compare ids only.
        let mut actual = Structure::new(equals.is_some());
        (self.walk)(&*decoded, encoding.is_human_readable(), &mut actual)?;
        if actual.hash != expected.hash {
            return Err(differs(likely_cause(&candidate.survey, encoding)));
        }
        if check == Check::Structure {
            return Ok(decoded);
        }
        // A value with a NaN in it does not even equal itself.
        let is_equal = equals.filter(|equals| equals(&*decoded, &*decoded)).map(|equals| equals(original, &*decoded));
        let prints_alike = || write_debug.is_none_or(|write| print_alike(write, original, &*decoded));
        let is_same = match (is_equal, &unwritten) {
            (Some(is_equal), None) => is_equal,
            (Some(is_equal), Some(_)) => is_equal && prints_alike(),
            (None, None) => prints_alike(),
            (None, Some(_)) => false,
        };
        if is_same { Ok(decoded) } else { Err(differs("`#[serde(skip)]` on a field, or a `Serialize` that rounds")) }
    }

    /// Decodes an entry's value, unless it was written by a type with other fields.
    pub fn decode_entry(&self, written: &Written, payload: &[u8], is_lossy: bool) -> Result<Option<Erased>, BoxError> {
        const OTHER_TYPE: &str = "it was written with another type";
        let fingerprint = (self.fingerprint)();
        let checks = written.checks;
        let is_own = written.fingerprint == fingerprint.hash;
        if !(is_own || (fingerprint.has_other_spelling && checks.is_none())) {
            return Err(OTHER_TYPE.into());
        }
        if written.is_absent {
            return Ok(None);
        }
        let value = self.decode(written.encoding, payload, None)?;
        if fingerprint.is_complete {
            return Ok(Some(value));
        }
        let mut names = FieldNames::default();
        let depth = catch_panic(|| (self.walk)(&*value, written.encoding.is_human_readable(), &mut names))?;
        // A new field that is left out when it is empty shows in no bytes, so only its name can give it away.
        let has_same_names = checks.map_or(is_own || !names.has_skipped, |checks| checks.has_field_names(names.hash()));
        // Without the whole hash, the bytes must agree too. Those of a lossy type never do.
        let needs_bytes = checks.is_none_or(|checks| checks.instance != 0) && !(is_lossy && is_own);
        let encodes_alike = || run(depth, || Ok(are_alike(&(self.encode)(&*value, written.encoding)?, payload)));
        if has_same_names && (!needs_bytes || encodes_alike()?) { Ok(Some(value)) } else { Err(OTHER_TYPE.into()) }
    }
}

/// What the decoded value must meet.
#[derive(Clone, Copy, PartialEq)]
enum Check {
    /// No difference can be found.
    Same,
    /// serde shows no difference. This keeps `lossy` from accepting a loss that another encoding avoids.
    Structure,
    Decodes,
}

fn does_not_decode(error: BoxError) -> BoxError {
    if error.is::<Limit>() { error } else { DoesNotDecode(error).into() }
}

#[derive(Debug)]
struct DoesNotDecode(BoxError);

impl fmt::Display for DoesNotDecode {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("it does not read back: ")?;
        // With the same formatter, which says whether the error may quote the value.
        fmt::Display::fmt(&self.0, formatter)?;
        formatter.write_str(
            ". The likely cause: `skip_serializing_if` or `skip_serializing` without `default`, or a type that this codec \
             lacks",
        )
    }
}

impl std::error::Error for DoesNotDecode {}

fn likely_cause(survey: &Survey, encoding: Encoding) -> &'static str {
    if survey.has_some_null {
        "a `Some(None)` or `Some(())`, which becomes `None`"
    } else if survey.has_non_finite && encoding == Encoding::Json {
        "a NaN or an infinity, which JSON lacks"
    } else {
        "an `untagged` enum whose earlier variant also fits, or a `rename` or `with` that holds in one direction only"
    }
}

/// Whether the two hold the same bytes, in any order, since a map's entries come in any.
fn are_alike(one: &[u8], other: &[u8]) -> bool {
    let counts = |bytes: &[u8]| {
        let mut counts = [0_u32; 256];
        bytes.iter().for_each(|&byte| counts[usize::from(byte)] += 1);
        counts
    };
    one == other || (one.len() == other.len() && counts(one) == counts(other))
}

/// Finds the [`Comparison`] of `T`. As in `shape`, method resolution takes the highest `RANK` whose bounds hold.
pub struct Traits<T: ?Sized, const RANK: u8 = 3>(PhantomData<fn(&T)>);

impl<T> Traits<T> {
    pub(crate) const NEW: Self = Self(PhantomData);
}

fn equals<T: PartialEq + 'static>(one: &dyn Any, other: &dyn Any) -> bool {
    one.downcast_ref::<T>() == other.downcast_ref::<T>()
}

fn write_debug<T: Debug + 'static>(value: &dyn Any, out: &mut dyn fmt::Write) -> fmt::Result {
    write!(out, "{:?}", value.downcast_ref::<T>())
}

impl<T: PartialEq + Debug + 'static> Traits<T, 3> {
    pub fn comparison(&self) -> Comparison {
        Comparison { equals: Some(equals::<T>), write_debug: Some(write_debug::<T>) }
    }
}

impl<T: PartialEq + 'static> Traits<T, 2> {
    pub fn comparison(&self) -> Comparison {
        Comparison { equals: Some(equals::<T>), write_debug: None }
    }
}

impl<T: Debug + 'static> Traits<T, 1> {
    pub fn comparison(&self) -> Comparison {
        Comparison { equals: None, write_debug: Some(write_debug::<T>) }
    }
}

impl<T> Traits<T, 0> {
    pub fn comparison(&self) -> Comparison {
        Comparison::default()
    }
}

crate::base::falls_back!(Traits: 3 => 2, 2 => 1, 1 => 0);
