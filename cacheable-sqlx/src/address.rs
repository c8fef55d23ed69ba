//! The pool's server and login, for the connection that the cache opens by itself.

use percent_encoding::percent_decode_str;
use sqlx::ConnectOptions;
use sqlx::postgres::PgConnectOptions;

/// As libpq's `key='value'` pairs. Other options are left out, since the cache copies the settings that matter.
pub(crate) fn address_of(options: &PgConnectOptions) -> String {
    // Only the URL shows the password and the certificates. sqlx panics if it cannot put the host or the user there.
    let url = options.clone().host("host").username("user").to_url_lossy();
    let host = options.get_socket().map_or(options.get_host().into(), |folder| folder.to_string_lossy());
    let mut pairs: Vec<(String, String)> = [
        ("host", host.trim_matches(['[', ']'])),
        ("port", &options.get_port().to_string()),
        ("user", options.get_username()),
        ("password", &percent_decode_str(url.password().unwrap_or_default()).decode_utf8_lossy()),
        ("dbname", options.get_database().unwrap_or_default()),
        ("options", ""),
    ]
    .map(|(name, value)| (name.to_owned(), value.to_owned()))
    .into();
    let without_label = |value: &str| value.strip_prefix("file: ").unwrap_or(value).to_owned();
    let of_connecting = url.query_pairs().filter(|(name, _)| name.starts_with("ssl") || name == "hostaddr");
    pairs.extend(of_connecting.map(|(name, value)| (name.into_owned(), without_label(&value))));
    let pair =
        |(name, value): &(String, String)| format!("{name}='{}'", value.replace('\\', "\\\\").replace('\'', "\\'"));
    pairs.iter().map(pair).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_part_of_a_login_is_kept() {
        let options = PgConnectOptions::new_without_pgpass()
            .host("::1")
            .port(7)
            .username("a@b")
            .password("it's %41\\")
            .database("d");
        assert_eq!(
            address_of(&options.ssl_mode(sqlx::postgres::PgSslMode::VerifyCa).ssl_root_cert("/a b.pem")),
            r"host='::1' port='7' user='a@b' password='it\'s %41\\' dbname='d' options='' sslmode='verify-ca' sslrootcert='/a b.pem'"
        );
    }
}
