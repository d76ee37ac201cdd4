package test

import (
	"encoding/json"
	"flag"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/hack/lab/image"
)

const churnImage = "lab.local/churn:1"

var churnSeed = flag.Int("seed", 1, "the seed of the first pod that runs test/churn; further pods count up from it")

func TestChurnIsRightAfterEachMove(t *testing.T) {
	t.Parallel()
	churnRoundTheNodes(t, 2, 6)
}

// The damage is what a faulty move might do. It is done from the node, to a pod that stays where it is.
func TestChurnNoticesDamage(t *testing.T) {
	t.Parallel()
	const seed = 1 << 30
	loadChurn(t)
	c := startChurn(t, seed, node3)
	on(t, node3, `process=/proc/$(pgrep -of "^/churn $1 ") page=$(getconf PAGESIZE)
		for region in $(seq 0 63); do
			dd if=/dev/zero of=$process/mem bs=$page seek=$((0x2000000000 / page + region * 49 + 24)) count=1 conv=notrunc 2>/dev/null || :
		done
		for file in $process/root/data/files/*/*; do printf damage | dd of=$file conv=notrunc,nocreat 2>/dev/null || :; done
		for file in $process/root/tmp/files/*/*; do cp $file $process/root/tmp/copy && mv $process/root/tmp/copy $file || :; done
		rm $process/root/dev/shm/listed/lasting-7`, fmt.Sprint(seed))
	for worker, finding := range map[string]string{"memory": "holds 0,", "files /data": "", "files /tmp": "", "listing /dev/shm": "left out lasting-7"} {
		eventually(t, func() error {
			found := c.report("/audit").mismatches()
			return expect(slices.ContainsFunc(found, func(mismatch string) bool {
				return strings.HasPrefix(mismatch, worker) && strings.Contains(mismatch, finding)
			}), "%s has noticed nothing; the others: %q", worker, found)
		})
	}
}

// churnReport is what test/churn says of itself.
type churnReport struct {
	Instance string
	// Raced counts the operations that began while memory was loading.
	Raced   int
	Workers []struct {
		Name, Doing, Mismatch string
		Audited               bool
	}
	Counts map[string]int
}

func (r churnReport) operations() (sum int) {
	for _, count := range r.Counts {
		sum += count
	}
	return sum
}

func (r churnReport) mismatches() (found []string) {
	for _, worker := range r.Workers {
		if worker.Mismatch != "" {
			found = append(found, fmt.Sprintf("%s, in %q: %s", worker.Name, worker.Doing, worker.Mismatch))
		}
	}
	return found
}

// churn is a run of test/churn, in whichever pod has it now.
type churn struct {
	*space
	pod         *corev1.Pod
	first, last churnReport
}

func loadChurn(t *testing.T) {
	t.Helper()
	sources, err := filepath.Glob("churn/*.c")
	require.NoError(t, err)
	program := filepath.Join(t.TempDir(), "churn")
	options := []string{"-O1", "-s", "-static", "-pthread", "-Wall", "-o", program}
	_, err = cluster.Output(exec.CommandContext(t.Context(), "gcc", slices.Concat(options, sources)...))
	require.NoError(t, err)
	require.NoError(t, lab.LoadImage(t.Context(), image.Spec{Name: churnImage, Entrypoint: []string{"/churn"}, Programs: map[string]string{"/churn": program}}))
}

// startChurn needs loadChurn.
func startChurn(t *testing.T, seed int, node *cluster.Machine) *churn {
	t.Helper()
	const ballastMiB = "32"
	pod := subjectPod("churn", fmt.Sprint(seed), ballastMiB, "/tmp", "/data", "/dev/shm")
	pod.Spec.NodeName, pod.Spec.Containers[0].Image = node.Name, churnImage
	mount(pod, "data", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}})
	c := &churn{space: newSpace(t)}
	c.pod = c.startUnverified(pod)
	c.audit()
	c.first = c.last
	return c
}

// startUnverified is start without the annotation that has each move verify the memory.
func (s *space) startUnverified(pod *corev1.Pod) *corev1.Pod {
	s.Helper()
	pod.Namespace = s.namespace
	require.NoError(s, api.Create(s.Context(), pod))
	return await(s, pod, "ready", ready)
}

// beginUnverified is begin without verifyMemory, as users move pods.
func (s *space) beginUnverified(how spec) *migration {
	s.Helper()
	m := &migration{ObjectMeta: metav1.ObjectMeta{GenerateName: "move-"}, Spec: how}
	s.create(m)
	return m
}

func (c *churn) report(path string) (report churnReport) {
	c.Helper()
	require.NoError(c, json.Unmarshal([]byte(c.get(addressOf(c.pod, subjectPort), path)), &report))
	return report
}

// ask requires that the program has found nothing wrong so far.
func (c *churn) ask(path string) {
	c.Helper()
	c.last = c.report(path)
	if c.first.Instance != "" && c.first.Instance != c.last.Instance {
		earlier, _ := c.try("logs", "--previous", c.pod.Name)
		c.Fatalf("the program was restarted, after it wrote: %s", earlier)
	}
	if found := c.last.mismatches(); found != nil {
		c.Fatalf("the program has found:\n%s\nIts log:\n%s", strings.Join(found, "\n"), c.kubectl("logs", c.pod.Name))
	}
}

// audit has each worker compare its whole model.
func (c *churn) audit() {
	c.Helper()
	c.ask("/audit")
	eventually(c.T, func() error {
		c.ask("/")
		for _, worker := range c.last.Workers {
			if !worker.Audited {
				return fmt.Errorf("the worker %q is still in %q", worker.Name, worker.Doing)
			}
		}
		return nil
	})
}

// move moves the program with default settings, and audits it.
func (c *churn) move(to *cluster.Machine) *migration {
	c.Helper()
	m := c.awaitPhase(c.beginUnverified(live(c.pod, to.Name)), v1alpha1.PhaseSucceeded)
	if m.Status.Attempt > 1 {
		// The pause may catch a state that lasts only a moment.
		c.Logf("the move to %s took %d attempts:\n%s", to.Name, m.Status.Attempt, c.events(m))
	}
	c.pod = c.space.pod(m.Status.TargetPod)
	c.audit()
	return m
}

// requireExercised keeps a run from passing by having done too little.
func (c *churn) requireExercised() {
	c.Helper()
	require.NotEmpty(c, c.first.Counts)
	eventually(c.T, func() error {
		c.ask("/")
		for operation, count := range c.last.Counts {
			if count == c.first.Counts[operation] {
				return fmt.Errorf("%q has not been done since the start", operation)
			}
		}
		return nil
	})
	assert.Positive(c, c.last.Raced, "no operation raced with the loading of memory")
	c.Logf("%d operations, of which %d while memory loaded", c.last.operations(), c.last.Raced)
}

// churnRoundTheNodes shares some moves among pods that move at the same time.
func churnRoundTheNodes(t *testing.T, pods, moves int) {
	loadChurn(t)
	for i := range pods {
		t.Run(fmt.Sprint("seed-", *churnSeed+i), func(t *testing.T) {
			t.Parallel()
			c := startChurn(t, *churnSeed+i, lab.Nodes[i%len(lab.Nodes)])
			for move := range (moves + i) / pods {
				m := c.move(lab.Nodes[(i+move+1)%len(lab.Nodes)])
				t.Logf("move %d: frozen for %d ms", move+1, m.Status.FrozenMilliseconds)
			}
			c.requireExercised()
		})
	}
}
