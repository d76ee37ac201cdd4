package faults

import (
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/hack/lab/machine"
	. "drover.dev/drover/test/harness"
)

// suspension is a pod that is being suspended or resumed when a fault strikes.
type suspension struct {
	*Witness
	pod     *corev1.Pod
	m       *Migration
	at      string
	release func()
}

func beginSuspension(t *testing.T) *suspension {
	pod := SubjectPod("app", "--memory=1")
	metav1.SetMetaDataAnnotation(&pod.ObjectMeta, v1alpha1.AnnotationKeepAddress, "true")
	c := &suspension{Witness: NewSpace(t).Witness(pod), release: func() {}}
	c.pod = c.Start(pod)
	c.AwaitBeat()
	c.m = c.BeginHeld(Spec{PodName: pod.Name, Store: v1alpha1.StoreSuspend, KeepName: new(true)}, v1alpha1.PhasePending)
	return c
}

func (c *suspension) holdIn(phase v1alpha1.Phase) {
	c.HoldIn(c.m, phase)
	c.m = Await(c.Space, c.m, "held in "+string(phase), IsHeld)
}

func (c *suspension) suspend() {
	c.HoldIn(c.m, "")
	c.m = c.AwaitPhase(c.m, v1alpha1.PhaseSuspended)
}

// askToResume does nothing unless the pod waits for that.
func (c *suspension) askToResume() {
	_, _ = c.Try("patch", "pod", c.pod.Name, "-p", `{"spec":{"schedulingGates":null}}`)
}

// suspensionPoints each take a suspension to where the fault is to strike.
var suspensionPoints = map[string]func(*suspension){
	"Dump": func(c *suspension) {
		hold := c.HoldCRIU(c.m, Node1, "pre-dump")
		c.HoldIn(c.m, "")
		hold.AwaitPID()
		c.release = hold.Release
	},
	"Stored":    func(c *suspension) { c.holdIn(v1alpha1.PhaseCopying) },
	"Replacing": func(c *suspension) { c.holdIn(v1alpha1.PhaseReplacing) },
	"Suspended": (*suspension).suspend,
	"Placed": func(c *suspension) {
		c.suspend()
		c.HoldIn(c.m, v1alpha1.PhaseReplacing)
		c.askToResume()
		c.holdIn(v1alpha1.PhaseReplacing)
	},
	"Restore": func(c *suspension) {
		c.suspend()
		for _, node := range Lab.Nodes {
			c.HoldCRIU(c.m, node, AfterRestore)
		}
		c.askToResume()
		c.m = c.AwaitPhase(c.m, v1alpha1.PhaseRestoring)
		target, err := Lab.Node(c.m.Status.TargetNode)
		require.NoError(c, err)
		c.HoldCRIU(c.m, target, AfterRestore).AwaitPID()
		c.release = func() {
			for _, node := range Lab.Nodes {
				c.HoldCRIU(c.m, node, AfterRestore).Release()
			}
		}
	},
}

// suspendAtEachPoint reaches those that have a deadline last.
func suspendAtEachPoint(t *testing.T) (cells []*suspension) {
	for _, at := range []string{"Suspended", "Replacing", "Placed", "Restore", "Dump", "Stored"} {
		c := beginSuspension(t)
		c.at = at
		suspensionPoints[at](c)
		cells = append(cells, c)
	}
	return cells
}

func TestTheFaultMatrixOfSuspensions(t *testing.T) {
	WithPlacesForAll(t)
	AllowHolds(t)
	for name, f := range map[string]Fault{
		"agents":     AgentDies(Lab.Nodes...),
		"controller": {OfDrover: true, Outage: ControllerDies},
		"containerd": {Outage: CrashOn(cluster.Containerd, Lab.Nodes...)},
		"kubelet":    {Outage: CrashOn(cluster.Kubelet, Lab.Nodes...)},
		"api-server": {WithoutAPI: true, Outage: apiServerDies},
	} {
		t.Run(name, func(t *testing.T) {
			cells := suspendAtEachPoint(t)
			lift := f.Outage(t)
			for _, c := range cells {
				if c.release(); !f.WithoutAPI {
					c.HoldIn(c.m, "")
					c.askToResume()
				}
			}
			if f.OfDrover {
				CheckOutOfTheWay(t, Node1, Node2)
			}
			lift()

			for _, c := range cells {
				c.HoldIn(c.m, "")
			}
			for _, c := range cells {
				t.Run(c.at, func(t *testing.T) { c.T = t; c.judge(Success) })
			}
			CheckOutOfTheWay(t, Lab.Nodes...)
		})
	}
	t.Run("store", storeIsAway)
}

// storeIsAway hides the store from the nodes, until each suspension has failed for that or ended without it.
func storeIsAway(t *testing.T) {
	cells := suspendAtEachPoint(t)
	var lifts []func()
	for _, node := range Lab.Nodes {
		On(t, node, `mount -t tmpfs -o ro none "$1"`, machine.SharedDir)
		lift := sync.OnceFunc(func() { On(t, node, `umount --lazy "$1"`, machine.SharedDir) })
		t.Cleanup(lift)
		lifts = append(lifts, lift)
	}
	for _, c := range cells {
		c.release()
		c.HoldIn(c.m, "")
	}
	for _, c := range cells {
		c.resumeUntil("set back or over", func(m *Migration) bool { return m.Status.Over() || m.Status.Ledger.Storing.Setback != nil })
	}
	for _, lift := range lifts {
		lift()
	}
	ends := map[string]v1alpha1.Reason{"Dump": v1alpha1.ReasonStoreFailed}
	for _, c := range cells {
		t.Run(c.at, func(t *testing.T) { c.T = t; c.judge(ends[c.at]) })
	}
}

func (c *suspension) resumeUntil(what string, reached func(*Migration) bool) {
	Await(c.Space, c.m, what, func(m *Migration) bool {
		if m.Status.Phase == v1alpha1.PhaseSuspended {
			c.askToResume()
		}
		return reached(m)
	})
}

func (c *suspension) judge(end v1alpha1.Reason) {
	c.resumeUntil("over", func(m *Migration) bool { return m.Status.Over() })
	m := c.CheckOwnGuarantees(c.m)
	c.Logf("%s in attempt %d: %s", m.Status.Phase, m.Status.Attempt, m.Status.Message)
	require.Equal(c, end, m.Status.Reason, m.Status.Message)
	require.Equal(c, end == Success, MovedLive(m), m.Status.Message)
	Eventually(c.T, func() error {
		left := c.Kubectl("get", "podsnapshots", "-o", "name")
		return Expect(left == "", "NothingLeftBehind: %s", left)
	})
}
