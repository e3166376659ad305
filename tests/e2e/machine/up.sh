#!/bin/sh
# up.sh DIR: in new network and mount namespaces, makes a machine and an "internet" behind a veth.
#
#   the machine    198.51.100.1   10.9.0.1   registries on 127.0.0.1:5000 and :5001, and ports 7 and 80
#   the internet   198.51.100.2 and .3, 2001:db8::2, and the private 10.9.0.2; see internet.py
set -eu
dir=$1 here=$(dirname "$0")
cd "$dir"

# The machine's own /etc, with a name server, users and a file for ssh to check the owner of.
mkdir etc etc-work
mount -t overlay overlay -o "lowerdir=/etc,upperdir=$dir/etc,workdir=$dir/etc-work" /etc
rm -f /etc/resolv.conf
echo 'nameserver 10.9.0.2' >/etc/resolv.conf
printf 'single:x:61001:61001::/:/bin/sh\nranged:x:61002:61002::/:/bin/sh\ngit::61003:61003::%s:/bin/sh\n' "$dir" >>/etc/passwd
echo 'ranged:900000000:65536' | tee /etc/subuid >/etc/subgid
mkdir -p /etc/ssh/ssh_config.d
echo 'StrictHostKeyChecking no' >/etc/ssh/ssh_config.d/test.conf
mount --bind "$RUST_SYSROOT" /mnt

mount -t tmpfs tmpfs /run
ip netns add internet
there() { nsenter --net=/run/netns/internet "$@"; }
ip link add out type veth peer name in netns internet
for address in 198.51.100.1/24 10.9.0.1/24; do ip address add $address dev out; done
for address in 198.51.100.2/24 198.51.100.3/24 10.9.0.2/24; do there ip address add $address dev in; done
ip address add 2001:db8::1/64 dev out nodad
there ip address add 2001:db8::2/64 dev in nodad
for device in lo out; do ip link set $device up; done
for device in lo in; do there ip link set $device up; done

openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout ca.key -out ca.pem -subj /CN=test-ca
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout web.key -out web.pem -subj /CN=web \
  -CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE \
  -addext 'subjectAltName=DNS:web.example.test,DNS:other.example.test,DNS:registry.example.test'
sh "$here/packages.sh"

# The password is `secret`.
# shellcheck disable=SC2016
echo 'tenant:$2y$04$.P.zB5vFhER0IyggTs7FCOfcWxwMu5NK9sJopv/jm.2U4Sv1EhREy' >htpasswd
for port in 5000 5001; do
  printf 'version: 0.1\nlog: {level: error}\nstorage: {filesystem: {rootdirectory: %s}}\nhttp: {addr: "127.0.0.1:%s"}\n' \
    "$dir/registry-$port" $port >$port.yaml
done
echo "auth: {htpasswd: {realm: test, path: $dir/htpasswd}}" >>5001.yaml
docker-registry serve 5000.yaml &
docker-registry serve 5001.yaml &
dropbearkey -t ed25519 -f host.key
there dropbear -F -E -B -r host.key -P dropbear.pid -p 198.51.100.2:22 &
there python3 "$here/internet.py" &
python3 "$here/internet.py" machine &

for url in 127.0.0.1:5000 127.0.0.1:5001 127.0.0.1:80 198.51.100.2:80; do
  until curl -s -o /dev/null "http://$url/"; do sleep 0.05; done
done
: >requests.log
touch ready
wait
