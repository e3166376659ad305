#!/bin/sh
# containers.sh ROOTFS.tar.gz COMMAND...: runs the benchmark's group `containers`, such as with
# `cargo bench -- containers`, in namespaces that have a registry and a Docker daemon of their own.
# It needs root, crun, curl, dockerd, docker and docker-registry.
set -eu
if [ $$ != 1 ]; then
  WORK=$(mktemp -d /var/tmp/leasehold-containers-XXXXXX)
  trap 'rm -rf "$WORK"' EXIT
  export WORK
  unshare --net --mount --pid --fork --kill-child --mount-proc sh "$0" "$@"
  exit
fi
rootfs=$1
shift
mount -t tmpfs tmpfs /run
ip link set lo up
ip address add 198.51.100.1/32 dev lo

printf 'version: 0.1\nlog: {level: error}\nstorage: {filesystem: {rootdirectory: %s}}\nhttp: {addr: "127.0.0.1:5000"}\n' \
  "$WORK/registry" >"$WORK/registry.yaml"
docker-registry serve "$WORK/registry.yaml" >"$WORK/registry.log" 2>&1 &
dockerd --data-root "$WORK/docker" --cgroup-parent "leasehold-bench-$(basename "$WORK")" >"$WORK/docker.log" 2>&1 &
for _ in $(seq 300); do docker info >/dev/null 2>&1 && break; sleep 0.1; done
docker import "$rootfs" 127.0.0.1:5000/debian >/dev/null
docker push -q 127.0.0.1:5000/debian >/dev/null

export LEASEHOLD_TEST_BUNDLE="$WORK/bundle"
mkdir -p "$WORK/bundle/rootfs"
tar -C "$WORK/bundle/rootfs" -xf "$rootfs"
crun spec --bundle "$WORK/bundle"
sed -i 's/"terminal": true/"terminal": false/; s/"sh"/"true"/' "$WORK/bundle/config.json"
# crun refuses a machine that has both versions of cgroups.
! mountpoint -q /sys/fs/cgroup/unified || umount /sys/fs/cgroup/unified
status=0
"$@" || status=$?
rmdir /sys/fs/cgroup/*/leasehold-bench-"$(basename "$WORK")" 2>/dev/null || true
exit $status
