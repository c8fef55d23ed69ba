//! The annotated function, taken apart. Its body stays raw tokens, so that half-typed code keeps
//! its own errors and completions.

use proc_macro2::{Delimiter, Group, Span, TokenStream};
use quote::{ToTokens, quote};
use syn::ext::IdentExt;
use syn::parse::{Parse, ParseStream, Parser};
use syn::visit::Visit;
use syn::visit_mut::VisitMut;
use syn::{
    Attribute, Error, Expr, FnArg, Generics, Ident, Pat, Path, Result, ReturnType, Signature, Stmt, Token, Type,
    TypeParamBound, Visibility, WherePredicate,
};

use crate::tokens;

pub(crate) struct Function {
    /// Everything before the body, emitted as it came.
    head: TokenStream,
    pub signature: Signature,
    pub arguments: Vec<Argument>,
    /// What awaiting the function gives, with `_` for each `impl Trait`.
    pub output: Type,
    /// A `#[cache_evict]` or `#[cache_put]` follows this attribute.
    pub is_above_write: bool,
    pub body: TokenStream,
    pub body_span: Span,
    /// Present when `#[async_trait]` has boxed the body: its statements that unpack patterns.
    boxed: Option<Vec<Stmt>>,
}

/// One name that the signature binds.
pub(crate) struct Argument {
    pub name: Ident,
    pub cfgs: Vec<Attribute>,
    pub is_mutable: bool,
    /// Unknown for a name inside a pattern.
    pub ty: Option<Type>,
}

impl Parse for Function {
    fn parse(input: ParseStream) -> Result<Self> {
        let attributes = Attribute::parse_outer(input)?;
        let visibility: Visibility = input.parse()?;
        let signature: Signature =
            input.parse().map_err(|error| Error::new(error.span(), "this attribute goes on an `async fn`"))?;
        if input.peek(Token![;]) {
            return Err(input.error("there is no body to cache: put the attribute on the method in the `impl`"));
        }
        // This also looks through the invisible group around a `$body:block`.
        let body;
        let braces = syn::braced!(body in input);
        let mut function = Self {
            head: quote!(#(#attributes)* #visibility #signature),
            arguments: Vec::new(),
            output: match &signature.output {
                ReturnType::Default => syn::parse_quote!(()),
                ReturnType::Type(_, ty) => (**ty).clone(),
            },
            is_above_write: attributes.iter().any(is_write),
            body: body.parse()?,
            body_span: braces.span.join(),
            boxed: None,
            signature,
        };
        for input in &function.signature.inputs {
            if let FnArg::Typed(typed) = input {
                bind(&mut function.arguments, &typed.pat, &typed.attrs, Some(&typed.ty));
            }
        }
        if function.signature.asyncness.is_none() && function.unbox().is_none() {
            return Err(Error::new(function.signature.fn_token.span, "the cache is asynchronous: write `async fn`"));
        }
        InferImplTrait.visit_type_mut(&mut function.output);
        Ok(function)
    }
}

impl Function {
    pub fn argument(&self, name: &str) -> Option<&Argument> {
        self.arguments.iter().find(|argument| argument.name.unraw() == name)
    }

    /// The function with `statements` for its body.
    pub fn with_body(&self, statements: TokenStream) -> TokenStream {
        let head = &self.head;
        let body = self.braced(match &self.boxed {
            None => statements,
            Some(patterns) => quote!(Box::pin(async move { #(#patterns)* #statements })),
        });
        quote!(#head #body)
    }

    /// Puts the statements in the user's own braces. Coverage and the `dead_code` lint pass over code in a macro's.
    pub fn braced(&self, statements: TokenStream) -> Group {
        let mut block = Group::new(Delimiter::Brace, statements);
        block.set_span(self.body_span);
        block
    }

    /// Searches the body's text, since a format string can name a variable too.
    pub fn body_may_use(&self, name: &Ident) -> bool {
        let name = name.unraw().to_string();
        let text = self.body.to_string();
        text.split(|c: char| !c.is_alphanumeric() && c != '_').any(|word| word == name)
    }

    /// ```text
    /// fn f(..) -> Pin<Box<dyn Future<Output = R>>> { Box::pin(async move { body }) }
    /// ```
    /// is treated as `async fn f(..) -> R { body }`.
    fn unbox(&mut self) -> Option<()> {
        let statements = syn::Block::parse_within.parse2(self.body.clone()).ok()?;
        let [Stmt::Expr(Expr::Call(call), None)] = &statements[..] else { return None };
        let Expr::Async(block) = call.args.first()? else { return None };
        tokens::find(&call.func, "pin")?;
        let mut future = FutureOutput(None);
        future.visit_type(&self.output);
        self.output = future.0?;

        let mut patterns = Vec::new();
        self.body = TokenStream::new();
        for statement in &block.block.stmts {
            match statement {
                Stmt::Local(local) if self.unpacks_argument(local) => {
                    bind(&mut self.arguments, &local.pat, &local.attrs, None);
                    patterns.push(statement.clone());
                }
                Stmt::Local(local) if moves_argument(local) => patterns.push(statement.clone()),
                _ => statement.to_tokens(&mut self.body),
            }
        }
        self.arguments.retain(|argument| !is_positional(&argument.name));
        self.boxed = Some(patterns);
        Some(())
    }

    fn unpacks_argument(&self, local: &syn::Local) -> bool {
        let Some(init) = &local.init else { return false };
        let mut names = self.arguments.iter().map(|argument| &argument.name);
        names.any(|name| is_positional(name) && tokens::find(&init.expr, &name.to_string()).is_some())
    }
}

fn is_write(attribute: &Attribute) -> bool {
    attribute.path().segments.last().is_some_and(|last| last.ident == "cache_evict" || last.ident == "cache_put")
}

/// `let id = id;`, which `#[async_trait]` adds. Left in the body, it is unused if only the key names `id`.
fn moves_argument(local: &syn::Local) -> bool {
    let (Pat::Ident(binding), Some(init)) = (&local.pat, &local.init) else { return false };
    binding.mutability.is_none() && matches!(&*init.expr, Expr::Path(value) if value.path.is_ident(&binding.ident))
}

/// `#[async_trait]` gives these names to arguments that were patterns.
fn is_positional(name: &Ident) -> bool {
    name.to_string().starts_with("__arg")
}

fn bind(arguments: &mut Vec<Argument>, pattern: &Pat, attributes: &[Attribute], ty: Option<&Type>) {
    let mut names = BoundNames(Vec::new());
    names.visit_pat(pattern);
    let ty = ty.filter(|_| matches!(pattern, Pat::Ident(binding) if binding.by_ref.is_none()));
    arguments.extend(names.0.into_iter().map(|name| Argument {
        name,
        is_mutable: matches!(pattern, Pat::Ident(binding) if binding.mutability.is_some()),
        cfgs: attributes.iter().filter(|attribute| attribute.path().is_ident("cfg")).cloned().collect(),
        ty: ty.map(|ty| ungroup(ty).clone()),
    }));
}

/// Looks through the invisible group around a type that `macro_rules!` passed on.
pub(crate) fn ungroup(ty: &Type) -> &Type {
    match ty {
        Type::Group(group) => ungroup(&group.elem),
        _ => ty,
    }
}

/// The bounds of a type parameter, inline and after `where`. Those of a reference to it count too, since sqlx's
/// users write `for<'c> &'c mut C: Executor<'c>`.
pub(crate) fn bounds_of<'a>(parameter: &'a Path, generics: &'a Generics) -> impl Iterator<Item = &'a TypeParamBound> {
    let inline = generics.type_params().filter(|other| parameter.is_ident(&other.ident)).map(|other| &other.bounds);
    let predicates = generics.where_clause.iter().flat_map(|clause| &clause.predicates);
    let after_where = predicates.filter_map(|predicate| match predicate {
        WherePredicate::Type(other) if is_parameter(&other.bounded_ty, parameter) => Some(&other.bounds),
        _ => None,
    });
    inline.chain(after_where).flatten()
}

fn is_parameter(ty: &Type, parameter: &Path) -> bool {
    match ty {
        Type::Group(inner) => is_parameter(&inner.elem, parameter),
        Type::Reference(inner) => is_parameter(&inner.elem, parameter),
        Type::Path(ty) => ty.path.get_ident().is_some_and(|name| parameter.is_ident(name)),
        _ => false,
    }
}

pub(crate) struct BoundNames(pub Vec<Ident>);

impl Visit<'_> for BoundNames {
    fn visit_pat_ident(&mut self, pattern: &syn::PatIdent) {
        self.0.push(pattern.ident.clone());
        syn::visit::visit_pat_ident(self, pattern);
    }
}

struct FutureOutput(Option<Type>);

impl Visit<'_> for FutureOutput {
    fn visit_assoc_type(&mut self, binding: &syn::AssocType) {
        if binding.ident == "Output" {
            self.0.get_or_insert_with(|| binding.ty.clone());
        }
    }
}

struct InferImplTrait;

impl VisitMut for InferImplTrait {
    fn visit_type_mut(&mut self, ty: &mut Type) {
        match ty {
            Type::ImplTrait(_) => *ty = syn::parse_quote!(_),
            _ => syn::visit_mut::visit_type_mut(self, ty),
        }
    }
}
