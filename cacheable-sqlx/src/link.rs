//! What the cache needs of a sqlx connection, and of a statement's arguments.
//!
//! `PgArguments` has no getters, so its values and types are read in two ways that sqlx allows but does not promise. A check
//! at the first use finds out whether they still work.

use std::cell::Cell;
use std::fmt::{self, Write};
use std::sync::LazyLock;

use cacheable_runtime::driver::{Link, LinkError, Parameters};
use sqlx::encode::IsNull;
use sqlx::error::BoxDynError;
use sqlx::postgres::types::Oid;
use sqlx::postgres::{PgArgumentBuffer, PgArguments, PgRow, PgTypeInfo};
use sqlx::{Arguments, AssertSqlSafe, Encode, Executor, PgConnection, Postgres, Row, Type};

pub(crate) struct Bare<'a>(pub &'a mut PgConnection);

impl Link for Bare<'_> {
    type Arguments = PgArguments;

    async fn rows(
        &mut self,
        statement: &str,
        parameters: &[(u32, &[u8])],
    ) -> Result<Vec<Vec<Option<String>>>, LinkError> {
        let mut arguments = PgArguments::default();
        parameters.iter().try_for_each(|&(type_id, bytes)| arguments.add(Encoded { type_id, bytes }))?;
        let rows =
            self.0.fetch_all((AssertSqlSafe(statement), Some(arguments).filter(|_| !parameters.is_empty()))).await?;
        let texts = |row: &PgRow| (0..row.len()).map(|place| row.try_get_unchecked(place)).collect();
        Ok(rows.iter().map(texts).collect::<sqlx::Result<_>>()?)
    }

    fn read(arguments: &mut PgArguments) -> Option<Parameters> {
        static CAN_READ: LazyLock<bool> = LazyLock::new(|| can_read().unwrap_or(false));
        if *CAN_READ { parameters_of(arguments) } else { None }
    }

    async fn type_ids(&mut self, arguments: &mut PgArguments) -> Result<Vec<u32>, LinkError> {
        let each: Vec<String> = (1..=arguments.len()).map(|number| format!("pg_typeof(${number})::oid")).collect();
        // sqlx keeps one prepared statement for each text, whatever the types.
        let types = signature_of(arguments).replace(['\n', '\r'], " ");
        let query = AssertSqlSafe(format!("SELECT ARRAY[{}] -- {types}", each.join(", ")));
        let ids: Vec<Oid> = sqlx::query_scalar_with(query, arguments.clone()).fetch_one(&mut *self.0).await?;
        Ok(ids.into_iter().map(|id| id.0).collect())
    }
}

fn parameters_of(arguments: &mut PgArguments) -> Option<Parameters> {
    let copy = Cell::default();
    arguments.add(CopyBuffer(&copy)).err()?;
    let buffer = copy.take();
    let mut rest = &buffer[..];
    let mut next = |_| {
        let length = i32::from_be_bytes(rest.split_off(..4)?.try_into().ok()?);
        usize::try_from(length).map_or(Some(None), |length| Some(Some(rest.split_off(..length)?.to_vec())))
    };
    Some(Parameters {
        values: (0..arguments.len()).map(&mut next).collect::<Option<_>>()?,
        signature: signature_of(arguments),
    })
}

/// `Debug` prints the types, and then the values, where it is stopped.
fn signature_of(arguments: &PgArguments) -> String {
    struct UntilValues(String);

    impl Write for UntilValues {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            if text == "PgArgumentBuffer" { Err(fmt::Error) } else { self.0.write_str(text) }
        }
    }

    let mut signature = UntilValues(String::new());
    let _ = write!(signature, "{arguments:?}");
    signature.0
}

fn can_read() -> Option<bool> {
    fn read<T: for<'q> Encode<'q, Postgres> + Type<Postgres>>(value: T) -> Option<Parameters> {
        let mut arguments = PgArguments::default();
        arguments.add(None::<i16>).and_then(|()| arguments.add(value)).ok()?;
        parameters_of(&mut arguments)?;
        parameters_of(&mut arguments)
    }
    let (seven, eight, float) = (read(7_i32)?, read(8_i32)?, read(7_f32)?);
    Some(
        seven.values == [None, Some(vec![0, 0, 0, 7])]
            && seven.signature == eight.signature
            && seven.signature != float.signature,
    )
}

/// Its `encode` is handed the buffer of all earlier values. It copies that and fails, and sqlx then undoes the addition.
struct CopyBuffer<'a>(&'a Cell<Vec<u8>>);

impl Type<Postgres> for CopyBuffer<'_> {
    fn type_info() -> PgTypeInfo {
        <() as Type<Postgres>>::type_info()
    }
}

impl Encode<'_, Postgres> for CopyBuffer<'_> {
    fn encode_by_ref(&self, buffer: &mut PgArgumentBuffer) -> Result<IsNull, BoxDynError> {
        self.0.set(buffer.to_vec());
        Err(fmt::Error.into())
    }
}

/// A value that is in the binary format already.
struct Encoded<'a> {
    type_id: u32,
    bytes: &'a [u8],
}

impl Type<Postgres> for Encoded<'_> {
    fn type_info() -> PgTypeInfo {
        <() as Type<Postgres>>::type_info()
    }
}

impl Encode<'_, Postgres> for Encoded<'_> {
    fn encode_by_ref(&self, buffer: &mut PgArgumentBuffer) -> Result<IsNull, BoxDynError> {
        buffer.extend_from_slice(self.bytes);
        Ok(IsNull::No)
    }

    fn produces(&self) -> Option<PgTypeInfo> {
        Some(PgTypeInfo::with_oid(Oid(self.type_id)))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn this_release_of_sqlx_shows_its_arguments() {
        assert_eq!(super::can_read(), Some(true));
    }
}
