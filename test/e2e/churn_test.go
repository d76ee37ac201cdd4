package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	. "drover.dev/drover/test/harness"
)

func TestChurnIsRightAfterEachMove(t *testing.T) {
	t.Parallel()
	ChurnRoundTheNodes(t, 2, 6)
}

// The damage is what a faulty move might do. It is done from the node, to a pod that stays where it is.
func TestChurnNoticesDamage(t *testing.T) {
	t.Parallel()
	const seed = 1 << 30
	LoadChurn(t)
	c := StartChurn(t, seed, Node3)
	On(t, Node3, `process=/proc/$(pgrep -of "^/churn $1 ") page=$(getconf PAGESIZE)
		for region in $(seq 0 63); do
			dd if=/dev/zero of=$process/mem bs=$page seek=$((0x2000000000 / page + region * 49 + 24)) count=1 conv=notrunc 2>/dev/null || :
		done
		for file in $process/root/data/files/*/*; do printf damage | dd of=$file conv=notrunc,nocreat 2>/dev/null || :; done
		for file in $process/root/tmp/files/*/*; do cp $file $process/root/tmp/copy && mv $process/root/tmp/copy $file || :; done
		rm $process/root/dev/shm/listed/lasting-7`, fmt.Sprint(seed))
	for worker, finding := range map[string]string{"memory": "holds 0,", "files /data": "", "files /tmp": "", "listing /dev/shm": "left out lasting-7"} {
		Eventually(t, func() error {
			found := c.Report("/audit").Mismatches()
			return Expect(slices.ContainsFunc(found, func(mismatch string) bool {
				return strings.HasPrefix(mismatch, worker) && strings.Contains(mismatch, finding)
			}), "%s has noticed nothing; the others: %q", worker, found)
		})
	}
}

func TestChurnIsRightThroughStandbysAndTheStore(t *testing.T) {
	Long(t)
	ChurnThroughStandbysAndTheStore(t)
}
