#!/bin/sh
# Fills ./www with one small package for each of pip, npm, cargo, git and apt.
set -eu
url=https://web.example.test
mkdir -p src www/pip/greet www/npm www/cargo/gr/ee www/apt
head -c 3000000 /dev/urandom >www/large
cd src

mkdir greet-1.dist-info
echo 'print("from pip")' >greet.py
printf 'Metadata-Version: 2.1\nName: greet\nVersion: 1\n' >greet-1.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >greet-1.dist-info/WHEEL
: >greet-1.dist-info/RECORD
python3 -m zipfile -c ../www/pip/greet/greet-1-py3-none-any.whl greet.py greet-1.dist-info

mkdir package
echo '{"name": "greet", "version": "1.0.0"}' >package/package.json
echo 'console.log("from npm")' >package/index.js
tar -czf ../www/npm/greet.tgz package
echo '{"name": "greet", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0":
  {"name": "greet", "version": "1.0.0", "dist": {"tarball": "'$url'/npm/greet.tgz"}}}}' >../www/npm/greet

mkdir -p greet-1.0.0/src
printf '[package]\nname = "greet"\nversion = "1.0.0"\n' >greet-1.0.0/Cargo.toml
: >greet-1.0.0/src/lib.rs
tar -czf ../www/cargo/greet.crate greet-1.0.0
sum=$(sha256sum ../www/cargo/greet.crate | cut -d' ' -f1)
echo '{"dl": "'$url'/cargo/{crate}.crate"}' >../www/cargo/config.json
printf '{"name": "greet", "vers": "1.0.0", "deps": [], "features": {}, "cksum": "%s"}\n' "$sum" >../www/cargo/gr/ee/greet

git init -q repo
git -C repo -c user.name=test -c user.email=test@example.test commit -q --allow-empty -m 'from git'
git clone -q --bare repo ../www/repo.git
git -C ../www/repo.git update-server-info
chown -R git ../www/repo.git

# Like many real ones, it gives a file to another user.
mkdir -p deb/DEBIAN deb/usr/bin
printf 'Package: greet\nVersion: 1\nArchitecture: all\nMaintainer: test\nDescription: test\n' >deb/DEBIAN/control
printf '#!/bin/sh\nchown daemon:daemon /usr/bin/greet\n' >deb/DEBIAN/postinst
printf '#!/bin/sh\necho from apt\n' >deb/usr/bin/greet
chmod 755 deb/DEBIAN/postinst deb/usr/bin/greet
dpkg-deb --build deb ../www/apt/greet.deb
cd ../www/apt
{
  dpkg-deb --field greet.deb
  printf 'Filename: ./greet.deb\nSize: %s\nSHA256: %s\n' "$(wc -c <greet.deb)" "$(sha256sum greet.deb | cut -d' ' -f1)"
} >Packages
