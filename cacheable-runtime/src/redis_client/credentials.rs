//! The user and password for the data servers, which can change while the cache runs.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use redis::{Cmd, RedisConnectionInfo};

use super::connect_error::ConnectError;
use crate::base::{BoxError, ask_provider};

/// A user and a password, as a [`credentials_provider`](crate::Builder::credentials_provider) gives them.
#[derive(Clone)]
#[must_use]
pub struct Credentials {
    user: Option<String>,
    password: String,
    pub(super) valid_for: Option<Duration>,
}

pub(crate) type Provider = Arc<dyn Fn() -> BoxFuture<'static, Result<Credentials, BoxError>> + Send + Sync>;

/// Where each new connection gets its password.
#[derive(Clone)]
pub(crate) enum Secret {
    File(PathBuf),
    Provider(Provider),
}

pub(super) struct Login {
    /// From the settings or the URL.
    fixed: Option<Credentials>,
    /// Where the URL has a user and no password.
    url_user: Option<String>,
    secret: Option<Secret>,
}

impl Credentials {
    /// An empty user is Redis's default one.
    pub fn new(user: impl Into<String>, password: impl Into<String>) -> Self {
        Self { user: Some(user.into()).filter(|user| !user.is_empty()), password: password.into(), valid_for: None }
    }

    /// The time that the password has left. After half of it, the cache asks the provider again and sends a new `AUTH`.
    pub fn valid_for(self, time: Duration) -> Self {
        Self { valid_for: Some(time), ..self }
    }

    pub(super) fn add_to(&self, settings: RedisConnectionInfo) -> RedisConnectionInfo {
        let settings = settings.set_password(&self.password);
        match &self.user {
            Some(user) => settings.set_username(user),
            None => settings,
        }
    }

    pub(super) fn auth_command(&self) -> Cmd {
        redis::cmd("AUTH").arg(self.user.as_slice()).arg(&self.password).take()
    }
}

crate::base::debug!(Credentials, |this| user: this.user);

impl Login {
    pub fn new(url: &RedisConnectionInfo, given: Option<Credentials>, secret: Option<Secret>) -> Self {
        let in_url = || Some(Credentials::new(url.username().unwrap_or_default(), url.password()?));
        Self { fixed: given.or_else(in_url), url_user: url.username().map(str::to_owned), secret }
    }

    /// Whether a password that never changes has the form of a token of AWS IAM or Microsoft Entra.
    pub fn has_fixed_token(&self) -> bool {
        let is_token = |password: &str| {
            password.contains("X-Amz-Signature=") || (password.starts_with("eyJ") && password.matches('.').count() == 2)
        };
        self.secret.is_none() && self.fixed.as_ref().is_some_and(|fixed| is_token(&fixed.password))
    }

    /// `None` if there is no password.
    pub async fn credentials(&self) -> Result<Option<Credentials>, ConnectError> {
        match &self.secret {
            None => Ok(self.fixed.clone()),
            Some(Secret::File(path)) => {
                let user = self.fixed.as_ref().map_or(&self.url_user, |fixed| &fixed.user).clone();
                Ok(Some(Credentials { user, password: read_password(path).await?, valid_for: None }))
            }
            Some(Secret::Provider(provider)) => ask(Arc::clone(provider)).await.map(Some),
        }
    }
}

/// No message has the path, since the password itself may have been given in its place.
async fn read_password(path: &Path) -> Result<String, ConnectError> {
    let wrong = |problem: &dyn fmt::Display| ConnectError::Setting(format!("the `password_file` {problem}"));
    let text =
        tokio::fs::read_to_string(path).await.map_err(|error| wrong(&format_args!("cannot be read: {error}")))?;
    // Editors and `echo` add these.
    match text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']) {
        "" => Err(wrong(&"is empty")),
        password => Ok(password.to_owned()),
    }
}

async fn ask(provider: Provider) -> Result<Credentials, ConnectError> {
    let answer = ask_provider(async move { provider().await }).await;
    answer.map_err(|problem| ConnectError::Outage(format!("the credentials provider {problem}")))
}
