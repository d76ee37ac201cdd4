package harness

import (
	"net"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
)

// The checkers of docs/guarantees.md. A test makes a witness, moves the pod, and
// calls checkGuarantees once every fault is lifted.

// CheckGuarantees waits for the end of the witnessed pod's latest migration, runs
// all the checkers, and returns the migration.
func (w *Witness) CheckGuarantees(m *Migration) *Migration {
	w.Helper()
	m = w.CheckOwnGuarantees(m)
	CheckOutOfTheWay(w.T, NodesOf(m)...)
	return m
}

// CheckOwnGuarantees leaves out the guarantee that is about other pods.
func (w *Witness) CheckOwnGuarantees(m *Migration) *Migration {
	w.Helper()
	m = Await(w.Space, m, "over", func(m *Migration) bool { return m.Status.Over() })
	w.checkUndoUntilCommit(m)
	w.checkWholeBeforeResume(m)
	w.checkNothingLeftBehind(m)
	w.checkStateIsKept(m)
	w.checkStaysKnown(m)
	// These judge all that was heard so far.
	w.checkExactOrRefused()
	w.checkOneCopy(m)
	w.checkNoSilentColdStart(m)
	return m
}

func MovedLive(m *Migration) bool {
	return m.Status.Phase == v1alpha1.PhaseSucceeded && m.Status.Strategy == v1alpha1.StrategyLive
}

// admitsLoss reports whether the status says that the program did not run on.
func admitsLoss(m *Migration) bool {
	return m.Status.Phase == v1alpha1.PhaseFailed && slices.Contains([]v1alpha1.Reason{
		v1alpha1.ReasonPodStopped, v1alpha1.ReasonPodNotFound, v1alpha1.ReasonPodNotRunning, v1alpha1.ReasonTargetLost,
	}, m.Status.Reason)
}

func (w *Witness) checkOneCopy(m *Migration) {
	w.Helper()
	w.mu.Lock()
	defer w.mu.Unlock()
	assert.Empty(w, w.repeated, "OneCopy: the program ran in two places")
	if MovedLive(m) && !w.oldMayRestart {
		assert.LessOrEqual(w, int(w.restarts[m.Status.SourcePodUID]), w.ended, "OneCopy: the kubelet restarted the old pod")
	}
}

func (w *Witness) checkExactOrRefused() {
	w.Helper()
	w.mu.Lock()
	defer w.mu.Unlock()
	assert.Empty(w, w.changed, "ExactOrRefused: the program ran with other state in the kernel")
}

func (w *Witness) checkUndoUntilCommit(m *Migration) {
	w.Helper()
	if m.Status.Phase != v1alpha1.PhaseFailed || admitsLoss(m) {
		return
	}
	if m.Status.Checkpoint != nil {
		// The old pod was deleted, so it could be undone only by a restore.
		w.requireSound(w.Pod(m.Status.TargetPod))
		return
	}
	pod := w.Pod(m.Spec.PodName)
	if m.Status.SourcePodUID != "" {
		assert.Equal(w, m.Status.SourcePodUID, pod.UID, "UndoUntilCommit: it is another pod")
	}
	assert.LessOrEqual(w, int(Restarts(pod)), w.ended, "UndoUntilCommit: the pod restarted")
	w.requireSound(pod)
}

func (w *Witness) checkWholeBeforeResume(m *Migration) {
	w.Helper()
	if MovedLive(m) {
		w.requireSound(w.Pod(m.Status.TargetPod))
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	assert.Empty(w, w.corrupt, "WholeBeforeResume: the program ran with wrong memory")
}

// requireSound requires the subject to run, to answer, and to find all its memory right.
func (w *Witness) requireSound(pod *corev1.Pod) {
	w.Helper()
	if w.hearsBeats {
		w.AwaitBeat()
		w.RequireSame(AddressOf(pod, SubjectPort), w.State(pod))
	}
}

func (w *Witness) checkNoSilentColdStart(m *Migration) {
	w.Helper()
	w.mu.Lock()
	defer w.mu.Unlock()
	if admitsLoss(m) || m.Status.Strategy == v1alpha1.StrategyHandoff {
		return
	}
	assert.LessOrEqual(w, len(w.instances), 1+w.ended, "NoSilentColdStart: the program started afresh, and the status says: %s", m.Status.Message)
	if MovedLive(m) {
		// A container that restarts while it is parked runs nothing.
		assert.LessOrEqual(w, int(w.restarts[m.Status.TargetPodUID]-m.Status.Ledger.ParkedRestarts), w.ended, "NoSilentColdStart: the replacement restarted")
	}
}

// checkStateIsKept takes no reason in the status for an excuse: only what the test did, or asked for, is one.
func (w *Witness) checkStateIsKept(m *Migration) {
	w.Helper()
	w.mu.Lock()
	asked := m.Terms().Strategy == v1alpha1.StrategyHandoff || m.Terms().Strategy == v1alpha1.StrategyAuto && (m.Spec.AllowRestart || w.safeToRestart)
	excused := w.doomed || w.ended > 0 || asked && m.Status.Strategy == v1alpha1.StrategyHandoff
	w.mu.Unlock()
	if excused {
		return
	}
	require.Equal(w, v1alpha1.StrategyLive, m.Status.Strategy, "StateIsKept: nobody asked for a restart: %s", m.Status.Message)
	if !w.hearsBeats {
		require.False(w, admitsLoss(m), "StateIsKept: %s", m.Status.Message)
		return
	}
	w.AwaitBeat()
	w.mu.Lock()
	defer w.mu.Unlock()
	assert.Len(w, w.instances, 1, "StateIsKept: the program started afresh, and nothing had ended it: %s", m.Status.Message)
}

// checkStaysKnown follows the first pod, for which the witness has made a ConfigMap, for as long as its program runs.
func (w *Witness) checkStaysKnown(m *Migration) {
	w.Helper()
	w.mu.Lock()
	dependent := w.dependent
	w.mu.Unlock()
	if m.Status.Strategy != v1alpha1.StrategyLive || admitsLoss(m) || dependent == nil || dependent.OwnerReferences[0].UID != m.Status.SourcePodUID {
		return
	}
	owner := m.Status.SourcePodUID
	if MovedLive(m) || m.Status.Checkpoint != nil {
		owner = m.Status.TargetPodUID
	}
	err := API.Get(w.Context(), client.ObjectKeyFromObject(dependent), dependent)
	if w.deletedEarly && apierrors.IsNotFound(err) {
		return // Whoever deletes a pod asks for that.
	}
	require.NoError(w, err, "StaysKnown: what the pod owned is gone")
	assert.Equal(w, owner, dependent.OwnerReferences[0].UID, "StaysKnown: the program's pod does not own what it did")
	if MovedLive(m) && m.Status.TargetPod == m.Spec.PodName && w.hearsBeats {
		now := w.State(w.Pod(m.Status.TargetPod))
		for _, ip := range m.Status.SourceIPs {
			assert.Equal(w, now.Instance, w.StateAt(net.JoinHostPort(ip, strconv.Itoa(SubjectPort))).Instance, "StaysKnown: another program has the address")
		}
	}
}

// findNetworkTraces prints the probe rules and the network locks of the pods in namespace $1,
// and the mounts and processes of migration $2.
const findNetworkTraces = `
	for pod in /var/log/pods/"$1"_*; do
		nft list table inet drover-probes-v1 2>/dev/null | grep -F "${pod##*_}" || :
	done
	for spec in $(grep -lF "\"io.kubernetes.cri.sandbox-namespace\":\"$1\"" /run/containerd/io.containerd.runtime.v2.task/k8s.io/*/config.json 2>/dev/null); do
		pid=$(cat "${spec%/*}/init.pid" 2>/dev/null) || continue
		nsenter --target "$pid" --net nft list tables 2>/dev/null | grep -F drover-lock || :
	done
	grep -F "staging/$2" /proc/self/mountinfo || :
	grep -las "staging/$2" /proc/[0-9]*/cmdline | grep -v "^/proc/$$/" | xargs -r grep -lasE '^[^ ]*(runc|criu)' || :`

func (w *Witness) checkNothingLeftBehind(m *Migration) {
	w.Helper()
	w.RequireNothingLeft(m)
	for _, node := range NodesOf(m) {
		Eventually(w.T, func() error {
			traces := On(w.T, node, findNetworkTraces, w.Namespace, string(m.UID))
			return Expect(traces == "", "NothingLeftBehind: %s still has %s", node.Name, traces)
		})
	}
	Eventually(w.T, func() error {
		var left []string
		for _, pod := range w.Pods() {
			superseded := m.Status.Phase == v1alpha1.PhaseSucceeded && pod.UID == m.Status.SourcePodUID
			if superseded || pod.Annotations[v1alpha1.AnnotationAwaitRestore] == m.Name || slices.Contains(pod.Finalizers, v1alpha1.Finalizer) {
				left = append(left, pod.Name)
			}
		}
		return Expect(left == nil, "NothingLeftBehind: the pods %s", strings.Join(left, " and "))
	})
}

// CheckOutOfTheWay requires that on each node a Drover pod starts, runs a command
// and can be evicted. The fault matrix also calls it while Drover is down.
func CheckOutOfTheWay(t *testing.T, nodes ...*cluster.Machine) {
	t.Helper()
	s := NewSpace(t)
	var bystanders []*corev1.Pod
	for _, node := range nodes {
		pod := SubjectPod("bystander-"+node.Name, "--memory=1")
		// Otherwise its eviction would be a migration, wherever the controller is up.
		pod.Spec.NodeName, pod.Labels[v1alpha1.LabelOnEviction] = node.Name, string(v1alpha1.OnEvictionEvict)
		s.Create(pod)
		bystanders = append(bystanders, pod)
	}
	for _, pod := range bystanders {
		assert.Equal(t, "ok", s.Shell(s.Pod(pod.Name), "main", "echo ok"), "OutOfTheWay")
		require.NoError(t, s.Evict(pod.Name), "OutOfTheWay")
	}
	for _, pod := range bystanders {
		Eventually(t, func() error {
			err := API.Get(t.Context(), client.ObjectKeyFromObject(pod), &corev1.Pod{})
			return Expect(apierrors.IsNotFound(err), "OutOfTheWay: %s has not stopped", pod.Name)
		})
	}
}

// NodesOf returns the nodes that took part in a migration's last attempt.
func NodesOf(m *Migration) []*cluster.Machine {
	return slices.DeleteFunc(slices.Clone(Lab.Nodes), func(node *cluster.Machine) bool {
		return node.Name != m.Status.SourceNode && node.Name != m.Status.TargetNode
	})
}
