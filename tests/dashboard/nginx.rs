//! The dashboard behind a real proxy, which ends TLS and serves it under a path.

use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Command};

use reliable_mq::dashboard::{Access, Dashboard};
use serde_json::json;

use crate::browser::Browser;
use crate::site::*;
use crate::support::*;

struct Nginx {
    process: Child,
    dir: PathBuf,
    /// Where it serves the given locations.
    origin: String,
    /// Another port of the same host, with a page whose form is posted to `origin`.
    neighbour: String,
}

impl Nginx {
    async fn start(locations: &str, neighbour_posts_to: &str) -> Self {
        let dir = std::env::temp_dir().join(format!("reliable-mq-nginx-{}", uuid::Uuid::new_v4()));
        std::fs::create_dir(&dir).unwrap();
        let request = "req -x509 -config /dev/null -newkey rsa:2048 -nodes -days 1 \
            -subj /CN=127.0.0.1 -out cert.pem -keyout key.pem";
        let mut openssl = Command::new("openssl");
        let made = openssl.args(request.split_whitespace()).current_dir(&dir).output();
        assert!(made.expect("this test needs openssl").status.success());

        let free = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [ours, theirs] = free.map(|listener| listener.local_addr().unwrap());
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path {kind};"))
            .concat();
        let config = format!(
            "daemon off; master_process off; pid nginx.pid; events {{}}
            http {{
                {temporary} access_log off; ssl_certificate cert.pem; ssl_certificate_key key.pem;
                server {{ listen {ours} ssl; {locations} }}
                server {{
                    listen {theirs} ssl; default_type text/html;
                    return 200 '<form method=post action=\"https://{ours}{neighbour_posts_to}\"><input name=reason>';
                }}
            }}"
        );
        std::fs::write(dir.join("nginx.conf"), config).unwrap();
        let mut nginx = Command::new("nginx");
        let process = nginx.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(&dir).spawn();
        let process = process.expect("run scripts/test, or install nginx");
        let [origin, neighbour] = [ours, theirs].map(|address| format!("https://{address}"));
        let nginx = Self { process, dir, origin, neighbour };
        wait_for(true, async || TcpStream::connect(ours).is_ok()).await;
        nginx
    }
}

impl Drop for Nginx {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
        let _ = std::fs::remove_dir_all(&self.dir);
    }
}

/// Signs in and closes a message, after a neighbour has failed to.
async fn works_behind(site: &Site, locations: &str, path: &str) {
    send(&site.queue, 1).await;
    let nginx = Nginx::start(locations, &format!("{path}/change/close?id=1")).await;
    let browser = Browser::start().await;
    browser.open(&format!("{}{path}?token={SECRET}", nginx.origin)).await;
    browser.see(".tile.ready", "1").await;
    let loaded = "[location.search, getComputedStyle(document.querySelector('aside')).position]";
    assert_eq!(browser.eval(loaded).await, json!(["", "sticky"]));
    let cookie = &browser.devtools("Network.getCookies", json!({})).await["cookies"][0];
    let attributes = ["secure", "httpOnly", "path"].map(|name| &cookie[name]);
    assert_eq!(json!(attributes), json!([true, true, path]));

    browser.open(&nginx.neighbour).await;
    browser.submit("reason", "not ours").await;
    // Not a 401: the browser did send the cookie.
    browser.see("#problem", "must come from the dashboard's own pages").await;
    assert_eq!(site.db.count("status = 0").await, 1);

    browser.click("Overview").await;
    browser.click_path("//td[@data-label='Ready']/a").await;
    browser.click("Close all matching").await;
    browser.submit("reason", "through the proxy").await;
    browser.see("#notice.done", "Closed 1 message.").await;
    let address = browser.eval("location.origin + location.pathname").await;
    assert_eq!(address, format!("{}{path}/messages", nginx.origin));
    browser.assert_quiet().await;
}

#[tokio::test]
async fn it_works_behind_a_proxy_that_passes_the_path_on() {
    let site = Site::new().await;
    let upstream = site.url.strip_suffix("/shop/queue").unwrap();
    let location = format!(
        "location /shop/queue {{
            proxy_pass {upstream};
            proxy_set_header Host $http_host;
            proxy_set_header X-Forwarded-Proto $scheme;
        }}"
    );
    works_behind(&site, &location, "/shop/queue").await;
}

#[tokio::test]
async fn it_works_behind_a_proxy_that_takes_a_prefix_off() {
    let site = Site::new().await;
    let upstream = serve(Dashboard::new(site.queue.admin(), Access::token(SECRET)).router()).await;
    let location = format!(
        "location /queue/ {{
            proxy_pass {upstream}/;
            proxy_set_header Host $http_host;
            proxy_set_header X-Forwarded-Proto $scheme;
            proxy_set_header X-Forwarded-Prefix /queue;
        }}"
    );
    works_behind(&site, &location, "/queue").await;
}
