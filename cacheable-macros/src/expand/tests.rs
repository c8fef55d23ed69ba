use quote::quote;

use super::attribute;
use crate::options::Attribute;

#[test]
fn the_headline_attribute_expands_as_recorded() {
    let expansion = attribute(
        Attribute::Cacheable,
        quote!(key = "user:<id>", sync = true, null_ttl = "5m", jitter = "1..5m"),
        quote! {
            async fn find(&self, id: u64) -> Result<Option<User>, DbError> {
                self.database.user(id).await
            }
        },
    );
    let expansion = prettyplease::unparse(&syn::parse2(expansion).unwrap());
    if std::env::var_os("RECORD").is_some() {
        return std::fs::write("src/expand/find.expanded.txt", &expansion).unwrap();
    }
    assert!(expansion.lines().count() < 50);
    assert_eq!(expansion, include_str!("find.expanded.txt"), "\n{expansion}");
}

#[test]
fn shared_marks_the_target_of_each_attribute() {
    let attributes = [
        (Attribute::Cacheable, quote!(key = "<ids>")),
        (Attribute::Cacheable, quote!(key = "<ids>", reads = [users])),
        (Attribute::Batch, quote!(key = "<id>", each = id in ids)),
        (Attribute::Put, quote!(key = "<ids>")),
        (Attribute::Evict, quote!(key = "<ids>")),
    ];
    for (kind, options) in attributes {
        for is_shared in [true, false] {
            let expansion =
                attribute(kind, quote!(#options, shared = #is_shared), quote! { async fn f(ids: &[u64]) {} });
            assert_eq!(expansion.to_string().contains(". shared ()"), is_shared, "{expansion}");
        }
    }
}
