package harness

import (
	"cmp"
	"context"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
)

// Holds keep single migrations in a phase, so that one fault can meet many of them,
// each in another. They work from outside: Drover has no hooks for tests.

const (
	holdAnnotation = "test.drover.dev/hold"
	holdMessage    = "held by the test"
	// KeepFinalizer lets a test read the last status of a PodMigration that was deleted.
	KeepFinalizer = "test.drover.dev/keep"
)

// holdPolicy refuses the controller's write that would end the annotated phase, or its first step.
const holdPolicy = `
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: test-hold}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [drover.dev], apiVersions: ["*"], operations: [UPDATE], resources: [podmigrations/status]}
  validations:
    - message: ` + holdMessage + `
      expression: >-
        oldObject.metadata.?annotations[?'` + holdAnnotation + `'].orValue('none') != oldObject.?status.?phase.orValue('') ||
        object.status.phase == oldObject.status.phase && object.status.?ledger.?step.orValue('') == oldObject.status.?ledger.?step.orValue('')
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: test-hold}
spec: {policyName: test-hold, validationActions: [Deny]}
`

// holdScript is a CRIU action script. It notes CRIU's pid in /run/holds/UID.STAGE.reached,
// and waits while /run/holds/UID.STAGE exists.
const holdScript = `#!/bin/sh
set -- /run/holds/*."$CRTOOLS_SCRIPT_ACTION"
[ -e "$1" ] || exit 0
attempt=$(readlink /proc/$PPID/fd/* | sed -n 's#.*/drover/staging/\([^/]*\)/.*\.log$#\1#p' | head -n1)
hold=/run/holds/${attempt%-*}.$CRTOOLS_SCRIPT_ACTION
[ -e "$hold" ] || exit 0
echo $PPID >"$hold.reached"
while [ -e "$hold" ] && kill -0 $PPID; do sleep 0.1; done
`

// ApplyPolicy applies a manifest until the test ends.
func ApplyPolicy(t *testing.T, manifest string) {
	t.Helper()
	kubectl := func(verb string) error {
		cmd := Lab.Kubectl(context.Background(), verb, "-f", "-")
		cmd.Stdin = strings.NewReader(manifest)
		_, err := cluster.Output(cmd)
		return err
	}
	require.NoError(t, kubectl("apply"))
	t.Cleanup(func() { assert.NoError(t, kubectl("delete")) })
}

// AllowHolds prepares the cluster and the nodes until the test ends.
func AllowHolds(t *testing.T) {
	t.Helper()
	ApplyPolicy(t, holdPolicy+"---"+deletionPolicy)
	for _, node := range Lab.Nodes {
		On(t, node, `
			mkdir -p /etc/criu /run/holds
			printf %s "$1" >/usr/local/bin/hold-criu
			chmod +x /usr/local/bin/hold-criu
			echo 'action-script /usr/local/bin/hold-criu' >/etc/criu/default.conf`, holdScript)
		t.Cleanup(func() { On(t, node, `rm -rf /etc/criu/default.conf /run/holds`) })
	}

	// A policy takes effect a moment after it is stored.
	s := NewSpace(t)
	Eventually(t, func() error {
		m := s.BeginHeld(Spec{PodName: "absent"}, v1alpha1.PhasePending)
		m = Await(s, m, "held or over", func(m *Migration) bool { return IsHeld(m) || m.Status.Phase.Final() })
		s.HoldIn(m, "")
		return Expect(IsHeld(m), "the policy is not in force")
	})
}

// BeginHeld begins a migration that stays in the phase until holdIn says otherwise.
func (s *Space) BeginHeld(how Spec, phase v1alpha1.Phase) *Migration {
	s.Helper()
	how.KeepName = cmp.Or(how.KeepName, new(false))
	m := &Migration{Spec: how, ObjectMeta: metav1.ObjectMeta{
		GenerateName: "move-", Annotations: map[string]string{holdAnnotation: string(phase)}, Finalizers: []string{KeepFinalizer},
	}}
	s.Create(m)
	s.Cleanup(func() {
		patch := `[{"op":"remove","path":"/metadata/annotations"},{"op":"remove","path":"/metadata/finalizers/0"}]`
		assert.NoError(s, API.Patch(context.Background(), m, client.RawPatch(types.JSONPatchType, []byte(patch))))
	})
	return m
}

// HoldIn moves the hold to another phase, or to none.
func (s *Space) HoldIn(m *Migration, phase v1alpha1.Phase) {
	s.Helper()
	patch := `{"metadata":{"annotations":{"` + holdAnnotation + `":"` + string(cmp.Or(phase, "none")) + `"}}}`
	require.NoError(s, API.Patch(s.Context(), m.DeepCopy(), client.RawPatch(types.MergePatchType, []byte(patch))))
}

// IsHeld reports whether the hold has stopped the migration.
func IsHeld(m *Migration) bool {
	return string(m.Status.Phase) == m.Annotations[holdAnnotation] && strings.Contains(m.Status.Message, holdMessage)
}

// criuHold stops one migration's CRIU at a stage.
type criuHold struct {
	s    *Space
	Node *cluster.Machine
	File string
}

func (s *Space) HoldCRIU(m *Migration, node *cluster.Machine, stage string) criuHold {
	h := criuHold{s, node, "/run/holds/" + string(m.UID) + "." + stage}
	On(s.T, node, `: >"$1"`, h.File)
	return h
}

// AwaitPID waits until CRIU has come that far.
func (h criuHold) AwaitPID() (pid string) {
	h.s.Helper()
	Eventually(h.s.T, func() error {
		pid = On(h.s.T, h.Node, `cat "$1.reached" 2>/dev/null || :`, h.File)
		return Expect(pid != "", "CRIU has not reached %s", h.File)
	})
	return pid
}

func (h criuHold) Release() { On(h.s.T, h.Node, `rm -f "$1"`, h.File) }

// FilterOutput adds a rule for the packets that a node sends or passes on, until
// remove is called or the test ends.
func FilterOutput(t *testing.T, node *cluster.Machine, table, rule string) (remove func()) {
	t.Helper()
	On(t, node, `nft "table ip $1 { chain out { type filter hook postrouting priority 0; $2; }; }"`, table, rule)
	remove = func() { On(t, node, `nft destroy table ip "$1"`, table) }
	t.Cleanup(remove)
	return remove
}

// SignalProgram sends a signal to the first process of each container of a pod, from its node.
func SignalProgram(t *testing.T, node *cluster.Machine, pod types.UID, signal string) {
	t.Helper()
	On(t, node, EachTask+`kill -"$3" "$pid"; done`, string(pod), "container", signal)
}

// KillShim kills the shim of a pod, which serves its memory after a restore.
func KillShim(t *testing.T, node *cluster.Machine, pod types.UID) {
	t.Helper()
	On(t, node, EachTask+`kill -KILL $(sed -n 's/^PPid://p' /proc/"$pid"/status); done`, string(pod), "sandbox")
}

// EachTask opens a loop over the tasks of pod $1 that are of type $2, and fails if there is none.
const EachTask = `
	specs=$(grep -lF "\"io.kubernetes.cri.sandbox-uid\":\"$1\"" /run/containerd/io.containerd.runtime.v2.task/k8s.io/*/config.json || :)
	specs=$(grep -lF "\"io.kubernetes.cri.container-type\":\"$2\"" $specs /dev/null)
	for spec in $specs; do pid=$(cat "${spec%/*}/init.pid"); `

func (s *Space) DeletePod(name string) {
	s.Helper()
	require.NoError(s, API.Delete(s.Context(), &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: s.Namespace, Name: name}}))
}
