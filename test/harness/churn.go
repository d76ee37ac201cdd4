package harness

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

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint/memory"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/hack/lab/image"
)

const churnImage = "lab.local/churn:1"

var churnSeed = flag.Int("seed", 1, "the seed of the first pod that runs test/guests/churn; further pods count up from it")

// churnReport is what test/guests/churn says of itself.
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

func (r churnReport) Mismatches() (found []string) {
	for _, worker := range r.Workers {
		if worker.Mismatch != "" {
			found = append(found, fmt.Sprintf("%s, in %q: %s", worker.Name, worker.Doing, worker.Mismatch))
		}
	}
	return found
}

// churn is a run of test/guests/churn, in whichever pod has it now.
type churn struct {
	*Space
	pod         *corev1.Pod
	first, last churnReport
}

func LoadChurn(t *testing.T) {
	t.Helper()
	sources, err := filepath.Glob("../guests/churn/*.c")
	require.NoError(t, err)
	program := filepath.Join(t.TempDir(), "churn")
	options := []string{"-O1", "-s", "-static", "-pthread", "-Wall", "-o", program}
	_, err = cluster.Output(exec.CommandContext(t.Context(), "gcc", slices.Concat(options, sources)...))
	require.NoError(t, err)
	require.NoError(t, Lab.LoadImage(t.Context(), image.Spec{Name: churnImage, Entrypoint: []string{"/churn"}, Programs: map[string]string{"/churn": program}}))
}

// StartChurn needs loadChurn.
func StartChurn(t *testing.T, seed int, node *cluster.Machine) *churn {
	t.Helper()
	const ballastMiB = "32"
	pod := SubjectPod("churn", fmt.Sprint(seed), ballastMiB, "/tmp", "/data", "/dev/shm")
	pod.Spec.NodeName, pod.Spec.Containers[0].Image = node.Name, churnImage
	Mount(pod, "data", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}})
	c := &churn{Space: NewSpace(t)}
	c.pod = c.startUnverified(pod)
	c.audit()
	c.first = c.last
	return c
}

// startUnverified is start without the annotation that has each move verify the memory.
func (s *Space) startUnverified(pod *corev1.Pod) *corev1.Pod {
	s.Helper()
	pod.Namespace = s.Namespace
	require.NoError(s, API.Create(s.Context(), pod))
	return Await(s, pod, "ready", Ready)
}

func (c *churn) Report(path string) (report churnReport) {
	c.Helper()
	require.NoError(c, json.Unmarshal([]byte(c.Get(AddressOf(c.pod, SubjectPort), path)), &report))
	return report
}

// ask requires that the program has found nothing wrong so far.
func (c *churn) ask(path string) {
	c.Helper()
	c.last = c.Report(path)
	if c.first.Instance != "" && c.first.Instance != c.last.Instance {
		earlier, _ := c.Try("logs", "--previous", c.pod.Name)
		c.Fatalf("the program was restarted, after it wrote: %s", earlier)
	}
	if found := c.last.Mismatches(); found != nil {
		c.Fatalf("the program has found:\n%s\nIts log:\n%s", strings.Join(found, "\n"), c.Kubectl("logs", c.pod.Name))
	}
}

// audit has each worker compare its whole model.
func (c *churn) audit() {
	c.Helper()
	c.ask("/audit")
	Eventually(c.T, func() error {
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
func (c *churn) move(to *cluster.Machine) *Migration {
	c.Helper()
	m := c.AwaitPhase(c.BeginAsGiven(Spec{PodName: c.pod.Name, TargetNode: to.Name, KeepName: new(false), Terms: Terms{Strategy: v1alpha1.StrategyLive}}), v1alpha1.PhaseSucceeded)
	if m.Status.Attempt > 1 {
		// The pause may catch a state that lasts only a moment.
		c.Logf("the move to %s took %d attempts:\n%s", to.Name, m.Status.Attempt, c.Events(m))
	}
	c.pod = c.Pod(m.Status.TargetPod)
	c.audit()
	return m
}

// requireExercised keeps a run from passing by having done too little.
func (c *churn) requireExercised() {
	c.Helper()
	require.NotEmpty(c, c.first.Counts)
	Eventually(c.T, func() error {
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

// ChurnRoundTheNodes shares some moves among pods that move at the same time.
func ChurnRoundTheNodes(t *testing.T, pods, moves int) {
	LoadChurn(t)
	for i := range pods {
		t.Run(fmt.Sprint("seed-", *churnSeed+i), func(t *testing.T) {
			t.Parallel()
			c := StartChurn(t, *churnSeed+i, Lab.Nodes[i%len(Lab.Nodes)])
			for move := range (moves + i) / pods {
				m := c.move(Lab.Nodes[(i+move+1)%len(Lab.Nodes)])
				t.Logf("move %d: frozen for %d ms", move+1, m.Status.FrozenMilliseconds)
			}
			c.requireExercised()
		})
	}
}

// ChurnThroughStandbysAndTheStore has the program checkpointed, moved by its standby, and then suspended and resumed.
func ChurnThroughStandbysAndTheStore(t *testing.T) {
	const checkpoints = 4
	LoadChurn(t)
	c := StartChurn(t, *churnSeed, Node1)
	c.Kubectl("annotate", "pod", c.pod.Name, v1alpha1.AnnotationStandby+"=2s", v1alpha1.AnnotationKeepName+"=false")
	var standby *Migration
	for range checkpoints {
		standby = c.AwaitStandby(c.pod)
		c.audit()
	}
	target, err := Lab.Node(standby.Status.TargetNode)
	require.NoError(t, err)
	assert.Equal(t, standby.Name, c.move(target).Status.Standby)

	c.Kubectl("drover", "suspend", c.pod.Name)
	c.Kubectl("drover", "resume", c.pod.Name)
	c.pod = c.Pod(c.pod.Name)
	c.audit()
	c.requireExercised()
}

// ChurnWithTracking moves the program between two nodes whose agents find written pages in one way.
func ChurnWithTracking(t *testing.T, way memory.Tracking) {
	LoadChurn(t)
	for _, node := range []*cluster.Machine{Node1, Node2} {
		WithAgentFlags(t, node, "--tracking="+string(way))
	}
	c := StartChurn(t, *churnSeed, Node1)
	for _, to := range []*cluster.Machine{Node2, Node1, Node2} {
		assert.EqualValues(t, way, c.move(to).Status.Source.Pause.Tracking)
	}
	c.requireExercised()
}
