//! Headless Chromium, through the WebDriver protocol.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::site::{SECRET, Site, client};
use crate::support::*;

const FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync \
    --disable-background-networking --disable-component-update --disable-dev-shm-usage \
    --window-size=1280,900";

/// The width and height of a phone's screen, and of a desktop's.
pub(crate) const SCREENS: [(u32, u32); 2] = [(390, 844), (1280, 900)];

pub(crate) struct Browser {
    driver: Child,
    address: String,
    session: String,
}

impl Browser {
    pub(crate) async fn signed_in(site: &Site) -> Self {
        let browser = Self::start().await;
        browser.open(&site.at(&format!("?token={SECRET}"))).await;
        browser
    }

    pub(crate) async fn start() -> Self {
        let program = std::env::var_os("CHROMEDRIVER").unwrap_or("chromedriver".into());
        let driver = Command::new(program).arg("--port=0").stdout(Stdio::piped()).spawn();
        let driver = driver.expect("run scripts/test, or install Chromium and chromedriver");
        let mut browser = Self { driver, address: String::new(), session: String::new() };

        let lines = BufReader::new(browser.driver.stdout.take().unwrap()).lines();
        let (found, mut ports) = tokio::sync::mpsc::unbounded_channel();
        std::thread::spawn(move || {
            for line in lines.map_while(Result::ok) {
                if let Some((_, port)) = line.split_once("successfully on port ") {
                    let _ = found.send(port.trim_end_matches('.').to_owned());
                }
            }
        });
        browser.address = format!("127.0.0.1:{}", in_time(ports.recv()).await.unwrap());

        let mut flags: Vec<&str> = FLAGS.split_whitespace().collect();
        // Chromium's sandbox refuses to run as root.
        if Command::new("id").arg("-u").output().unwrap().stdout == b"0\n" {
            flags.push("--no-sandbox");
        }
        let wanted = json!({
            "goog:chromeOptions": { "args": flags },
            "goog:loggingPrefs": { "browser": "ALL" },
            // The proxy's certificate is made by the test.
            "acceptInsecureCerts": true,
        });
        let session = browser.call("", json!({ "capabilities": { "alwaysMatch": wanted } })).await;
        browser.session = format!("/{}", session.unwrap()["sessionId"].as_str().unwrap());
        browser
    }

    async fn call(&self, path: &str, body: Value) -> Result<Value, String> {
        let url = format!("http://{}/session{}{path}", self.address, self.session);
        let mut answer: Value =
            client().post(url).json(&body).send().await.unwrap().json().await.unwrap();
        match answer["value"].get("error") {
            Some(_) => Err(answer["value"]["message"].to_string()),
            None => Ok(answer["value"].take()),
        }
    }

    pub(crate) async fn open(&self, url: &str) {
        self.call("/url", json!({ "url": url })).await.unwrap();
    }

    pub(crate) async fn back(&self) {
        self.call("/back", json!({})).await.unwrap();
    }

    /// A command of the DevTools protocol.
    pub(crate) async fn devtools(&self, command: &str, parameters: Value) -> Value {
        self.call("/goog/cdp/execute", json!({ "cmd": command, "params": parameters }))
            .await
            .unwrap()
    }

    pub(crate) async fn resize(&self, (width, height): (u32, u32)) {
        let screen =
            json!({ "width": width, "height": height, "deviceScaleFactor": 1, "mobile": false });
        self.devtools("Emulation.setDeviceMetricsOverride", screen).await;
    }

    /// Asserts that on neither screen does any of the page lie off to the side. With
    /// `SCREENSHOTS=DIRECTORY` it also saves a picture of each, for a person to look at.
    pub(crate) async fn assert_fits(&self, name: &str) {
        let too_wide = "[...document.querySelectorAll('html, nav, .card, .scroll, .covered')]
            .filter((it) => it.scrollWidth > it.clientWidth + 1).map((it) => it.tagName + it.className)";
        for screen in SCREENS {
            self.resize(screen).await;
            if let Ok(directory) = std::env::var("SCREENSHOTS") {
                let height = self.eval("Math.min(document.documentElement.scrollHeight, 1700)");
                self.resize((screen.0, height.await.as_u64().unwrap() as u32)).await;
                let picture = self.devtools("Page.captureScreenshot", json!({})).await;
                let bytes = BASE64_STANDARD.decode(picture["data"].as_str().unwrap()).unwrap();
                std::fs::write(format!("{directory}/{name}-{}.png", screen.0), bytes).unwrap();
            }
            assert_eq!(self.eval(too_wide).await, json!([]), "{name} at {screen:?}");
        }
    }

    pub(crate) async fn count(&self, selector: &str) -> u64 {
        let count = format!("document.querySelectorAll({}).length", json!(selector));
        self.eval(&count).await.as_u64().unwrap()
    }

    pub(crate) async fn eval(&self, expression: &str) -> Value {
        self.try_eval(expression).await.unwrap()
    }

    async fn try_eval(&self, expression: &str) -> Result<Value, String> {
        self.call("/execute/sync", json!({ "script": format!("return {expression}"), "args": [] }))
            .await
    }

    /// Waits until the first match of a CSS selector has `text` in it.
    pub(crate) async fn see(&self, selector: &str, text: &str) {
        let read = format!("document.querySelector({})?.textContent", json!(selector));
        wait_for(Ok(text.to_owned()), async || {
            let seen = self.try_eval(&read).await?;
            Ok::<_, String>(if seen.as_str().is_some_and(|seen| seen.contains(text)) {
                text.into()
            } else {
                seen.to_string()
            })
        })
        .await;
    }

    /// Tries until it works, since a page may be loading or a live region may just have been replaced.
    async fn act(&self, xpath: &str, action: &str, body: Value) {
        wait_for(Ok::<_, String>(()), async || {
            let found = self.call("/element", json!({ "using": "xpath", "value": xpath })).await?;
            let id = found["element-6066-11e4-a52e-4f735466cecf"].as_str().unwrap();
            self.call(&format!("/element/{id}/{action}"), body.clone()).await.map(drop)
        })
        .await;
    }

    /// Clicks the first link or button with this label.
    pub(crate) async fn click(&self, label: &str) {
        let xpath = format!(
            "//*[self::a or self::button][normalize-space()='{label}' or @aria-label='{label}']"
        );
        self.act(&xpath, "click", json!({})).await;
    }

    pub(crate) async fn click_path(&self, xpath: &str) {
        self.act(xpath, "click", json!({})).await;
    }

    pub(crate) async fn tick(&self, name: &str) {
        self.act(&format!("//input[@name='{name}']"), "click", json!({})).await;
    }

    /// Types into a field, and presses Enter.
    pub(crate) async fn submit(&self, name: &str, text: &str) {
        self.act(
            &format!("//input[@name='{name}']"),
            "value",
            json!({ "text": format!("{text}\u{e007}") }),
        )
        .await;
    }

    /// No script has thrown, and the Content-Security-Policy has blocked nothing of ours.
    pub(crate) async fn assert_quiet(&self) {
        let log = self.call("/se/log", json!({ "type": "browser" })).await.unwrap();
        let loud = |entry: &&Value| entry["level"] == "SEVERE" && entry["source"] != "network";
        assert_eq!(log.as_array().unwrap().iter().find(loud), None);
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // Only killing the driver would leave Chromium and its profile behind.
        if let Ok(mut stream) = TcpStream::connect(&self.address) {
            let _ = stream.set_read_timeout(Some(Duration::from_secs(20)));
            let request = format!("GET /shutdown HTTP/1.1\r\nHost: {}\r\n\r\n", self.address);
            let _ = stream.write_all(request.as_bytes()).and_then(|()| stream.read(&mut [0]));
        }
        let _ = self.driver.kill();
        let _ = self.driver.wait();
    }
}
