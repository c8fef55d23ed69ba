//! What the compiler says to a wrong attribute. `TRYBUILD=overwrite` records new messages.

#[test]
fn a_wrong_attribute_is_one_short_error_on_its_token() {
    trybuild::TestCases::new().compile_fail("tests/ui/*.rs");
}
