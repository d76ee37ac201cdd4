package eviction

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/migration/queue"
	"drover.dev/drover/controller/preflight"
	"drover.dev/drover/controller/replacement"
)

// annotationAnswered on a PodMigration means that an evicter has been told that the pod is gone.
const annotationAnswered = "drover.dev/eviction-answered"

// evacuating is the text in a 429 by which the descheduler knows that the eviction has begun.
const evacuating = "Eviction triggered evacuation: "

const (
	// settleTime is how long past its deadline a move is given to end.
	settleTime = 15 * time.Second
	// retryWindow is how long after a move an eviction by name can be a retry of the one that caused it.
	retryWindow = 2 * time.Minute
	// failureMemory is how long evictions go ahead after a failed move, and blockedRetry
	// how long a pod that blocks waits to be tried again.
	failureMemory, blockedRetry = 5 * time.Minute, 30 * time.Second
)

// Settings are the controller's.
type Settings struct {
	// Stall is how long an eviction waits for a move that makes no progress.
	Stall time.Duration
	// Timeout is how long it waits for any move, unless it is 0 or the pod says.
	Timeout time.Duration
	// Restarters evict a pod in order to have it made anew.
	Restarters Requesters
	CoolDown   time.Duration
}

// Case is an eviction that is no dry run.
type Case struct {
	Settings
	Now             time.Time
	Namespace, Name string
	Requester       string
	// ByDescheduler is what the eviction says of itself.
	ByDescheduler bool
	// Pod is nil if none has the name. It is as its policy governs it.
	Pod *corev1.Pod
	// Migrations holds the namespace's unfinished ones, all that name the pod, and all that have brought a pod to its node.
	Migrations []v1alpha1.PodMigration
	// Queue has the cluster, and all its migrations as they were a moment ago.
	Queue queue.Queue
	// NodeEnd is as the function of that name returns it.
	NodeEnd Deadline
}

// Answer is what the evicter is told.
type Answer int

const (
	// Proceed leaves the eviction to the API server and the pod's budget.
	Proceed Answer = iota
	// Retry is 429.
	Retry
	// Gone is 404: the pod that was meant has left, and the one with its name is to stay.
	Gone
)

// Verdict is an Answer, and what must be written before it is given.
type Verdict struct {
	Answer Answer
	// Message is a warning if the answer is Proceed.
	Message string
	// Create is a migration to create. Annotate is one to give the annotations.
	Create, Annotate *v1alpha1.PodMigration
	Annotations      map[string]string
	// Mark is a pod to give AnnotationEvictsInBackground.
	Mark *corev1.Pod
}

// Judge answers an eviction.
func Judge(c Case) Verdict {
	standby := c.standby()
	if m := standby; m != nil && m.Status.CurrentSource().Standby.CheckpointAt != nil && !c.Queue.Cluster.Ready(m.Status.SourceNode) {
		return Verdict{Answer: Retry, Message: fmt.Sprintf("the pod holds the checkpoint of pod %s, whose node %s is not ready; cancel PodMigration %s to give that up",
			m.Spec.PodName, m.Status.SourceNode, m.Name)}
	}
	if i := slices.IndexFunc(c.Migrations, func(m v1alpha1.PodMigration) bool { return c.Pod != nil && m.Shelters(c.Pod.UID) }); i >= 0 {
		return Verdict{Answer: Retry, Message: c.Migrations[i].Status.Message}
	}
	if i := slices.IndexFunc(c.Migrations, c.moves); i >= 0 {
		return c.awaitMove(&c.Migrations[i])
	}
	pod := c.Pod
	if pod != nil && v1alpha1.OnlyHoldsToken(pod) {
		return Verdict{Answer: Gone, Message: "the pod has moved, and its object stays for a minute so that its token does"}
	} else if pod == nil || pod.DeletionTimestamp != nil {
		return Verdict{}
	}
	if standby != nil {
		return Verdict{} // Another takes its place.
	}
	last := c.lastMove()
	if last != nil {
		if verdict, settled := c.afterMove(last); settled {
			return verdict
		}
	}
	if !Moves(pod) || pod.Status.Phase != corev1.PodRunning {
		return Verdict{}
	}
	switch {
	case c.ByDescheduler && !c.Restarters.Has(c.Requester) && !metav1.HasAnnotation(pod.ObjectMeta, v1alpha1.AnnotationEvictsInBackground):
		return Verdict{Answer: Retry, Message: "Drover moves the pod on the descheduler's next pass, which will count the move against its limits", Mark: pod}
	case !c.Restarters.Has(c.Requester):
		return c.beginMove(last)
	case c.blocks():
		return Verdict{Answer: Retry, Message: "the pod asks to block its eviction, and a move would not restart it"}
	}
	return Verdict{}
}

// standby returns the PodMigration of which the pod is the standby, or nil.
func (c Case) standby() *v1alpha1.PodMigration {
	return c.find(func(m *v1alpha1.PodMigration) bool {
		return c.Pod != nil && m.Spec.Standby != "" && replacement.MadeFor(c.Pod, m) && c.Pod.UID != m.Status.SourcePodUID
	})
}

// Moves reports whether the pod asks to be moved when it is evicted.
func Moves(pod *corev1.Pod) bool {
	policy := v1alpha1.EvictionPolicyOf(pod)
	return policy != "" && policy != v1alpha1.OnEvictionEvict && !preflight.OfItsNode(pod)
}

func (c Case) moves(m v1alpha1.PodMigration) bool {
	switch pod := c.Pod; {
	case !m.Moving() || m.Spec.AfterDeletion || m.Auxiliary():
		return false
	case pod == nil:
		return m.Spec.PodName == c.Name && (m.Status.Sequential || m.Status.ViaInterim() && m.Status.Retiring())
	default:
		return m.Spec.PodName == pod.Name && cmp.Or(m.Status.SourcePodUID, pod.UID) == pod.UID || replaces(pod, &m)
	}
}

// replaces reports whether the migration has made the pod, or its second move has.
func replaces(pod *corev1.Pod, m *v1alpha1.PodMigration) bool {
	return m.Status.TargetPodUID == pod.UID || replacement.MadeFor(pod, m) || m.Status.AwaitsName() && m.Spec.PodName == pod.Name
}

func (c Case) blocks() bool {
	return c.Pod != nil && v1alpha1.EvictionPolicyOf(c.Pod) == v1alpha1.OnEvictionBlock
}

// timeout returns when the pod's or the controller's time for a first eviction ends, and a warning if the pod's is malformed.
func (c Case) timeout() (deadline Deadline, warning string) {
	if c.Timeout > 0 {
		deadline = Deadline{c.Now.Add(c.Timeout), "the controller's --eviction-timeout"}
	}
	if c.Pod == nil || !metav1.HasAnnotation(c.Pod.ObjectMeta, v1alpha1.AnnotationEvictionTimeout) {
		return deadline, ""
	}
	own, err := v1alpha1.DurationOr(c.Pod, v1alpha1.AnnotationEvictionTimeout, 0, time.Second, maxTimeout)
	if err != nil {
		return deadline, fmt.Sprintf(" The annotation %s is ignored: %v.", v1alpha1.AnnotationEvictionTimeout, err)
	}
	return Deadline{c.Now.Add(own), "the pod's annotation " + v1alpha1.AnnotationEvictionTimeout + " or its MigrationPolicy"}, ""
}

// notice returns when a move must have committed, for the pod to end before its node.
func (c Case) notice() Deadline {
	if c.Pod == nil || c.NodeEnd.At.IsZero() {
		return Deadline{}
	}
	return Deadline{Cutoff(c.Pod, c.Now, c.NodeEnd.At), c.NodeEnd.Setting}
}

// annotations note on a migration that this eviction waits for it.
func (c Case) annotations(deadline Deadline) map[string]string {
	annotations := map[string]string{v1alpha1.AnnotationEvictedUID: ""}
	if c.Pod != nil {
		annotations[v1alpha1.AnnotationEvictedUID] = string(c.Pod.UID)
	}
	if !deadline.At.IsZero() {
		annotations[v1alpha1.AnnotationEvictionDue], annotations[v1alpha1.AnnotationLimitedBy] = deadline.At.UTC().Format(time.RFC3339), deadline.Setting
	}
	return annotations
}

func (c Case) awaitMove(m *v1alpha1.PodMigration) Verdict {
	verdict := Verdict{Answer: Retry, Message: fmt.Sprintf("Drover is moving the pod (PodMigration %s is %s)", m.Name, cmp.Or(m.Status.Phase, v1alpha1.PhasePending))}
	// The descheduler would count a replacement until that is deleted.
	if c.Pod != nil && c.Pod.Name == m.Spec.PodName && cmp.Or(m.Status.SourcePodUID, c.Pod.UID) == c.Pod.UID {
		verdict.Message = evacuating + verdict.Message
	}
	due, notice := m.Due(), c.notice()
	evicted, awaited := m.Annotations[v1alpha1.AnnotationEvictedUID]
	switch why := c.outwaited(m); {
	case c.Pod == nil && m.Status.ViaInterim(), m.Status.InStore() && (c.Pod == nil || c.Pod.Spec.NodeName == ""):
		return gone(m)
	case !awaited:
		timeout, _ := c.timeout()
		verdict.Annotate, verdict.Annotations = m, c.annotations(timeout.orEarlier(notice))
	case !notice.At.IsZero() && (due.IsZero() || c.NodeEnd.At.Before(due)):
		verdict.Annotate, verdict.Annotations = m, c.annotations(notice)
		verdict.Annotations[v1alpha1.AnnotationEvictedUID] = evicted
	case why == "":
	case c.arrived(m) && c.Queue.Cluster.Leaving(c.Pod.Spec.NodeName) != "":
		// This eviction may mean its new node. The next will move it on.
	case c.arrived(m):
		return gone(m)
	case !c.blocks():
		return Verdict{Message: fmt.Sprintf("The pod is evicted without its state: PodMigration %s %s", m.Name, why)}
	}
	return verdict
}

// outwaited says why an eviction waits for the migration no longer, or is empty.
func (c Case) outwaited(m *v1alpha1.PodMigration) string {
	now := c.Now.Add(-settleTime)
	if due := m.Due(); !due.IsZero() && !m.Status.AwaitsName() {
		if now.Before(due) {
			return ""
		}
		return fmt.Sprintf("did not end by %s (%s)", due.UTC().Format(time.RFC3339), cmp.Or(m.Annotations[v1alpha1.AnnotationLimitedBy], "spec.deadline"))
	}
	if now.Before(c.Queue.StallsAt(m, c.Stall)) || now.Before(m.CreationTimestamp.Add(c.Stall)) {
		return ""
	}
	return fmt.Sprintf("has made no progress for %s (%s)", c.Stall, stallSetting)
}

// arrived reports whether the pod is the one that m made elsewhere, or resumed anywhere, under the evicted one's name.
func (c Case) arrived(m *v1alpha1.PodMigration) bool {
	pod := c.Pod
	return pod != nil && m.Spec.PodName == pod.Name && pod.UID != m.Status.SourcePodUID && (pod.Spec.NodeName != m.Status.SourceNode || m.Status.FromStore()) && replaces(pod, m)
}

func gone(m *v1alpha1.PodMigration) Verdict {
	return Verdict{
		Answer: Gone, Message: fmt.Sprintf("the pod has left node %s (PodMigration %s)", m.Status.SourceNode, m.Name),
		Annotate: m, Annotations: map[string]string{annotationAnswered: "true"},
	}
}

// lastMove returns the latest ended migration of this pod that an eviction waited for.
func (c Case) lastMove() (last *v1alpha1.PodMigration) {
	for i := range c.Migrations {
		m := &c.Migrations[i]
		ofPod := m.Annotations[v1alpha1.AnnotationEvictedUID] == string(c.Pod.UID) || m.Status.TargetPodUID == c.Pod.UID
		if ofPod && (m.Spec.PodName == c.Name || m.Status.BroughtBack()) && m.Status.CompletionTime != nil && metav1.HasAnnotation(m.ObjectMeta, v1alpha1.AnnotationEvictedUID) &&
			(last == nil || !m.Status.CompletionTime.Before(last.Status.CompletionTime) && !m.CreationTimestamp.Before(&last.CreationTimestamp)) {
			last = m
		}
	}
	return last
}

func (c Case) afterMove(m *v1alpha1.PodMigration) (verdict Verdict, settled bool) {
	age := c.Now.Sub(m.Status.CompletionTime.Time)
	switch {
	case c.arrived(m):
		// kubectl drain retries by name. Several may drain one node, and all mean the pod that has left it.
		retry := !metav1.HasAnnotation(m.ObjectMeta, annotationAnswered) || c.Queue.Cluster.Leaving(m.Status.SourceNode) != ""
		return gone(m), retry && age < retryWindow && c.Queue.Cluster.Leaving(c.Pod.Spec.NodeName) == ""
	case m.DeletionTimestamp != nil && metav1.HasAnnotation(m.ObjectMeta, v1alpha1.AnnotationRespondsTo):
		// Its request was withdrawn, which says nothing of whether the pod can move.
		return Verdict{Answer: Retry, Message: fmt.Sprintf("PodMigration %s is being removed, and another will follow", m.Name)}, true
	case m.Status.Reason == v1alpha1.ReasonDisruptionBudget:
		// The budget refuses an eviction too. When it allows one, the pod is to move rather than die.
		return Verdict{}, false
	case m.Status.LostItsRoom() && c.timesWithoutRoom(m) < v1alpha1.MaxMovesForRoom:
		return Verdict{}, false
	case !m.Spec.Evacuate || !m.Spec.AllowRestart || m.Cancelled():
		// Somebody else's move has failed, perhaps for the target or the strategy that they chose.
		return Verdict{}, false
	case c.blocks():
		return Verdict{Answer: Retry, Message: fmt.Sprintf("the pod asks to block its eviction, and PodMigration %s failed: %s", m.Name, m.Status.Message)}, age < blockedRetry
	}
	return Verdict{Message: fmt.Sprintf("The pod is evicted without its state, as PodMigration %s failed: %s", m.Name, m.Status.Message)}, age < failureMemory
}

func (c Case) beginMove(last *v1alpha1.PodMigration) Verdict {
	identity := string(c.Pod.UID)
	if last != nil {
		identity += string(last.UID)
	}
	timeout, warning := c.timeout()
	deadline := timeout.orEarlier(c.notice())
	m := &v1alpha1.PodMigration{
		ObjectMeta: metav1.ObjectMeta{Namespace: c.Namespace, Name: v1alpha1.MigrationName("evict", c.Name, identity), Annotations: c.annotations(deadline)},
		Spec:       Spec(c.Pod),
	}
	Limit(m, c.Now, deadline, c.Stall)
	m.Annotations[v1alpha1.AnnotationRequestedBy] = c.Requester
	m.Spec.AllowRestart, m.Spec.CoolDownSeconds = true, int32(c.CoolDown.Seconds())
	return Verdict{Answer: Retry, Message: evacuating + fmt.Sprintf("Drover is moving the pod (PodMigration %s).%s", m.Name, warning), Create: m}
}
