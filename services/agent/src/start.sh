#!/bin/sh
# Gets the agent into a sandbox, and reaches it: start.sh VERB SANDBOX_ID NAME FRAMING SIZE
#
#   install  saves standard input, of SIZE bytes, as the agent NAME, and starts that
#   listen   starts it unless it runs, and prints its path
#   connect  joins standard input and output to it
#
# The first line of output names the system. The exit code 66 means that the agent is missing.
set -e
# Commands feel free to empty /tmp. A provider that names a TMPDIR may have no /var/tmp of its own.
if [ -z "$LEASEHOLD_AGENT_HOME$TMPDIR" ] && [ -w /var/tmp ]; then export LEASEHOLD_AGENT_HOME=/var/tmp; fi
dir=${LEASEHOLD_AGENT_HOME:-${TMPDIR:-/tmp}}/.leasehold-$2
agent=$dir/$3

fail() { echo "$1" >&2; exit 1; }

uname -sm
[ -d "$dir" ] || mkdir -m 700 "$dir" || [ -d "$dir" ]
# shellcheck disable=SC3067 # Every shell has -O.
if [ -L "$dir" ] || [ ! -O "$dir" ]; then fail "$dir is another user's"; fi

if [ "$1" = install ]; then
    draft=$agent.$$
    trap 'rm -f "$draft"' EXIT
    if [ "$4" = base64 ]; then base64 -d; else cat; fi >"$draft"
    [ "$(wc -c <"$draft")" -eq "$5" ] || fail "the agent did not arrive whole"
    chmod 700 "$draft"
    mv -f "$draft" "$agent"
fi
[ -f "$agent" ] || exit 66
[ "$1" != connect ] || exec "$agent" connect "$agent.sock" "$4"
echo "leasehold-agent=$agent"
exec "$agent" listen "$agent.sock"
