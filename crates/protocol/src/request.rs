//! An HTTP request, as a file describes it and as it is then sent.

use std::collections::BTreeMap;

use axum::http::{HeaderMap, HeaderName, HeaderValue, Method, header::CONTENT_TYPE};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use url::{Url, form_urlencoded};

use crate::template::{Placeholder, Template, Tree, Unfit, Values};

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

#[derive(Clone, Debug)]
pub struct Request {
    pub method: Method,
    pub url: Url,
    pub headers: HeaderMap,
    pub body: String,
}

/// `[METHOD ]URL`, with POST by default. Its scheme, host and port are literal.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Route {
    method: Method,
    url: Template,
    pub origin: Url,
}

impl TryFrom<String> for Route {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (method, url) =
            text.trim().split_once(' ').filter(|(word, _)| !word.contains(':')).unwrap_or(("POST", text.trim()));
        let is_known = ["GET", "POST", "PUT", "PATCH", "DELETE"].contains(&method);
        let method =
            method.parse().ok().filter(|_| is_known).ok_or("the method must be GET, POST, PUT, PATCH or DELETE")?;
        let url = Template::try_from(url.trim().to_owned())?;
        let is_closed = url.start().split_once("://").is_some_and(|(_, rest)| rest.contains(['/', '?']));
        if !is_closed && url.placeholders().next().is_some() {
            return Err("a URL's scheme, host and port cannot have a placeholder".into());
        }
        let origin = Url::parse(url.start()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let origin = origin.ok_or("write a URL that starts with http:// or https://")?;
        if origin.password().is_some() || !origin.username().is_empty() {
            return Err("a URL is stored, so use token_env for its secret".into());
        }
        Ok(Self { method, url, origin })
    }
}

impl From<Route> for String {
    fn from(Route { method, url, .. }: Route) -> Self {
        format!("{method} {}", String::from(url))
    }
}

pub type Headers = BTreeMap<String, Template>;

pub fn check_headers(headers: &Headers) -> Result<(), String> {
    for (name, value) in headers {
        let parsed = name.parse::<HeaderName>().map_err(|_| format!("{name:?} is not the name of a header"))?;
        if ["host", "content-length", "transfer-encoding", "connection"].contains(&parsed.as_str()) {
            return Err(format!("the header {name} cannot be set"));
        }
        if String::from(value.clone()).contains(char::is_control) {
            return Err(format!("the header {name} has a control character"));
        }
    }
    Ok(())
}

pub enum Content<'a> {
    Json(&'a Tree),
    Form(&'a Tree),
    /// JSON that is sent as it is.
    Fixed(&'a str),
}

impl Route {
    pub fn post(url: Url) -> Self {
        Self { method: Method::POST, url: Template::literal(url.as_str()), origin: url }
    }

    pub fn placeholders(&self) -> impl Iterator<Item = &Placeholder> {
        self.url.placeholders()
    }

    /// `headers` must have passed [`check_headers`]. A GET has no body.
    pub fn request(&self, headers: &Headers, content: Content, values: Values) -> Result<Request, Unfit> {
        let url = self.fill_url(values)?;
        let (content_type, body) = match content {
            _ if self.method == Method::GET => (None, String::new()),
            Content::Fixed(json) => (Some("application/json"), json.to_owned()),
            Content::Json(tree) => (Some("application/json"), tree.json(values)?.get().to_owned()),
            Content::Form(tree) => {
                let mut fields = Vec::new();
                tree.fields("", values, &mut fields)?;
                let form = form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish();
                (Some("application/x-www-form-urlencoded"), form)
            }
        };
        let mut all: HeaderMap =
            content_type.map(|name| (CONTENT_TYPE, HeaderValue::from_static(name))).into_iter().collect();
        for (name, template) in headers {
            let value = template.fill(values, |header, value| {
                header.push_str(value);
                (!value.contains(char::is_control)).ok_or("has a control character, and so cannot stand in a header")
            })?;
            if let (Ok(name), Ok(value)) = (name.parse::<HeaderName>(), HeaderValue::from_bytes(value.as_bytes())) {
                all.insert(name, value);
            }
        }
        Ok(Request { method: self.method.clone(), url, headers: all, body })
    }

    fn fill_url(&self, values: Values) -> Result<Url, Unfit> {
        if self.placeholders().next().is_none() {
            return Ok(self.origin.clone());
        }
        let url = self.url.fill(values, |url, value| {
            // Escaping cannot keep these from changing a path.
            if !url.contains('?') && matches!(value, "" | "." | "..") {
                return Err("is empty or only dots, and so cannot stand in a URL's path");
            }
            url.extend(utf8_percent_encode(value, RESERVED));
            Ok(())
        })?;
        url.parse().map_err(|_| Unfit(Placeholder(vec!["url".into()]), "is not a URL once it is filled in"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{json, value::RawValue};

    use super::*;
    use crate::template::pick;

    fn request(route: &str, header: &str, is_form: bool, input: &str) -> Result<Request, Unfit> {
        let input = RawValue::from_string(input.into()).unwrap();
        let tree = json!({"a": "{{x}}", "b": {"c": "<{{x}}>"}}).try_into().unwrap();
        let headers = Headers::from([("x-note".into(), header.to_owned().try_into().unwrap())]);
        let content = if is_form { Content::Form(&tree) } else { Content::Json(&tree) };
        Route::try_from(route.to_owned())
            .unwrap()
            .request(&headers, content, &|at| pick(&input, &at.0).map(ToOwned::to_owned))
    }

    #[test]
    fn a_value_stays_data_wherever_it_stands() {
        let (route, nasty) = ("PUT http://hotel/a/{{x}}?q={{x}}", r#"{"x": "../b?c=\"&{{x}}#"}"#);
        let (json, form) = (request(route, "", false, nasty).unwrap(), request(route, "", true, nasty).unwrap());
        let escaped = "..%2Fb%3Fc%3D%22%26%7B%7Bx%7D%7D%23";
        assert_eq!(json.url.as_str(), format!("http://hotel/a/{escaped}?q={escaped}"));
        assert_eq!(json.body, r#"{"a":"../b?c=\"&{{x}}#","b":{"c":"<../b?c=\"&{{x}}#>"}}"#);
        assert_eq!(form.body, format!("a={escaped}&b%5Bc%5D=%3C{escaped}%3E"));
        assert!(request(route, "", false, r#"{"x": ".."}"#).is_err());
        assert!(request("http://hotel", "{{x}}", false, r#"{"x": "a\r\nb: c"}"#).is_err());
        assert!(Route::try_from("http://hotel{{x}}/a".to_owned()).is_err());
    }

    #[test]
    fn a_number_keeps_its_type_and_every_digit() {
        let body = request("http://hotel", "", false, r#"{"x": 12345678901234567890123.10}"#).unwrap().body;
        assert!(body.starts_with(r#"{"a":12345678901234567890123.10,"#), "{body}");
    }
}
