package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/selection"
	"k8s.io/apimachinery/pkg/util/rand"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
)

const (
	// These are the limits of a NodeDrain's spec.
	maxConcurrency, maxReason = 100, 256
)

// Nodes is those that are named, or those that a label selector matches.
type Nodes struct {
	Names    []string
	Selector string
}

func (n Nodes) find(ctx context.Context, api client.Reader) (found []corev1.Node, err error) {
	selector, err := labels.Parse(n.Selector)
	if err != nil {
		return nil, BadInputf("--node-selector %q is malformed: %v", n.Selector, err)
	} else if len(n.Names) == 0 {
		var list corev1.NodeList
		if err = api.List(ctx, &list, client.MatchingLabelsSelector{Selector: selector}); err == nil && len(list.Items) == 0 {
			err = BadInputf("--node-selector %s matches no node", n.Selector)
		}
		return list.Items, err
	} else if n.Selector != "" {
		return nil, BadInputf("%s cannot be given with --node-selector", n.Names[0])
	}
	for _, argument := range n.Names {
		var node corev1.Node
		if name := strings.TrimPrefix(argument, "node/"); validation.IsDNS1123Subdomain(name) != nil {
			return nil, BadInputf("%q is not a valid node name", argument)
		} else if err := api.Get(ctx, client.ObjectKey{Name: name}, &node); err != nil {
			return nil, orBadInput(err)
		}
		if !slices.ContainsFunc(found, func(other corev1.Node) bool { return other.Name == node.Name }) {
			found = append(found, node)
		}
	}
	return found, nil
}

// DrainRequest is a NodeDrain's spec, with the parts that a user types as text.
type DrainRequest struct {
	Nodes Nodes
	// NodesAtOnce is 0 for all.
	NodesAtOnce int
	Spec        v1alpha1.NodeDrainSpec
	// Start and Deadline are each a time in RFC 3339, or a duration from now.
	Start, Deadline string
	Window          time.Duration
	Selector        string
	// Fallback is matched without regard to case.
	Fallback string
	Wait     bool
}

func (r DrainRequest) spec(now time.Time) (spec v1alpha1.NodeDrainSpec, err error) {
	spec = r.Spec
	spec.WindowSeconds = int32(r.Window.Seconds())
	spec.Fallback = oneOf(r.Fallback, v1alpha1.FallbackAuto, v1alpha1.FallbackHandoff, v1alpha1.FallbackEvict, v1alpha1.FallbackNone)
	switch {
	case spec.Fallback == "":
		return spec, BadInputf("--fallback must be Auto, Handoff, Evict or None, not %q", r.Fallback)
	case spec.Concurrency < 1 || spec.Concurrency > maxConcurrency:
		return spec, BadInputf("--concurrency must be from 1 to %d, not %d", maxConcurrency, spec.Concurrency)
	case utf8.RuneCountInString(spec.Reason) > maxReason:
		return spec, BadInputf("--reason may have at most %d characters", maxReason)
	case r.NodesAtOnce < 0:
		return spec, BadInputf("--nodes-at-once must be at least 1, or 0 for all, not %d", r.NodesAtOnce)
	case r.Window != 0 && r.Window < time.Second:
		return spec, BadInputf("--window must be at least 1s, not %v", r.Window)
	case r.Selector != "":
		if spec.PodSelector, err = labelSelector(r.Selector); err != nil {
			return spec, BadInputf("--selector: %v", err)
		}
	}
	if spec.StartTime, err = moment("--start", r.Start, now); err == nil {
		spec.Deadline, err = deadline(r.Deadline, now)
	}
	if err == nil && spec.StartTime != nil && spec.Deadline != nil && spec.StartTime.Unix() >= spec.Deadline.Unix() {
		err = BadInputf("--start %s is not before --deadline %s", r.Start, r.Deadline)
	}
	return spec, err
}

// labelSelector also reads "!=", which a LabelSelector spells as "notin".
func labelSelector(text string) (*metav1.LabelSelector, error) {
	requirements, err := labels.ParseToRequirements(text)
	if err != nil {
		return nil, err
	}
	var terms []string
	for _, requirement := range requirements {
		term := requirement.String()
		if requirement.Operator() == selection.NotEquals {
			term = fmt.Sprintf("%s notin (%s)", requirement.Key(), requirement.ValuesUnsorted()[0])
		}
		terms = append(terms, term)
	}
	return metav1.ParseToLabelSelector(strings.Join(terms, ","))
}

// Drain creates a NodeDrain for each node, and shows one after another until its end. It returns an error unless all
// succeeded. An interrupt leaves them running; dry runs are deleted again.
func Drain(ctx context.Context, api client.Client, request DrainRequest, progress *Progress) (err error) {
	spec, err := request.spec(time.Now())
	if err != nil {
		return err
	} else if len(request.Nodes.Names) == 0 && request.Nodes.Selector == "" {
		return BadInputf("give a NODE or --node-selector")
	}
	nodes, err := request.Nodes.find(ctx, api)
	if err != nil {
		return err
	}
	if spec.DryRun {
		request.NodesAtOnce = 1 // Those of one chain share the room.
	}
	drains := chain(nodes, spec, request.NodesAtOnce)
	whole := false
	defer func() {
		// Left alone, they would drain the nodes whenever the controller came back.
		for i := 0; i < len(drains) && (!whole || spec.DryRun || errors.Is(err, errNoController)); i++ {
			if drains[i].UID != "" {
				err = errors.Join(err, remove(ctx, api, drains[i]))
			}
		}
	}()
	// The later ones come first, so that no pod is moved to their nodes.
	for _, drain := range slices.Backward(drains) {
		if err := submit(ctx, api, drain); err != nil {
			return err
		}
	}
	whole = true
	for _, drain := range drains {
		if spec.DryRun {
			progress.Seen = append(progress.Seen, drain)
		} else {
			progress.created("nodedrain", drain)
		}
	}
	for i := 0; i < len(drains) && (request.Wait || spec.DryRun) && (ctx.Err() == nil || err == nil) && !errors.Is(err, errNoController); i++ {
		if len(drains) > 1 {
			progress.line("\nNode " + drains[i].Spec.NodeName + ":")
		}
		table := &drainTable{Progress: progress}
		err = errors.Join(err, drainFailure(drains[i], followDrain(ctx, api, drains[i], func() { table.show(&drains[i].Status, spec.DryRun) })))
	}
	return err
}

// chain makes each drain wait for the one that is atOnce places ahead of it.
func chain(nodes []corev1.Node, spec v1alpha1.NodeDrainSpec, atOnce int) (drains []*v1alpha1.NodeDrain) {
	const suffixLength = 5
	for i, node := range nodes {
		if spec.NodeName = node.Name; atOnce > 0 && i >= atOnce {
			spec.After = drains[i-atOnce].Name
		}
		drains = append(drains, &v1alpha1.NodeDrain{ObjectMeta: metav1.ObjectMeta{Name: nameStem(node.Name) + rand.String(suffixLength)}, Spec: spec})
	}
	return drains
}

// followDrain keeps it up to date until its end.
func followDrain(ctx context.Context, api client.Reader, drain *v1alpha1.NodeDrain, show func()) error {
	began := time.Now()
	return wait.PollUntilContextCancel(ctx, pollInterval, false, func(ctx context.Context) (bool, error) {
		seen := &v1alpha1.NodeDrain{}
		if err := api.Get(ctx, client.ObjectKeyFromObject(drain), seen); err != nil {
			return false, unlessPassing(err)
		}
		if *drain = *seen; drain.Status.Phase == "" && time.Since(began) > pickupTimeout {
			return false, errNoController
		}
		show()
		return drain.Status.Phase.Final(), nil
	})
}

func drainFailure(drain *v1alpha1.NodeDrain, followed error) error {
	switch {
	case apierrors.IsNotFound(followed):
		return errors.New("the NodeDrain was deleted")
	case followed != nil && !drain.Spec.DryRun && !errors.Is(followed, errNoController):
		return fmt.Errorf("stopped watching (%w), but the drain goes on; to cancel it: kubectl drover cancel drain/%s", followed, drain.Name)
	case followed == nil && drain.Status.Phase == v1alpha1.PhaseFailed:
		return fmt.Errorf("%s: %s", drain.Status.Reason, printable(drain.Status.Message))
	}
	return followed
}

// cancelDrainsOfNode first cancels the node's other drains that have begun, since each may hold its cordon.
func cancelDrainsOfNode(ctx context.Context, api client.Client, last *v1alpha1.NodeDrain, progress *Progress) error {
	drains, err := Drains(ctx, api)
	for i := 0; i < len(drains) && err == nil; i++ {
		if other := &drains[i]; other.Spec.NodeName == last.Spec.NodeName && other.UID != last.UID && other.Status.StartTime != nil {
			err = cancelDrain(ctx, api, other, &Progress{Out: io.Discard})
		}
	}
	if err != nil {
		return err
	}
	return cancelDrain(ctx, api, last, progress)
}

// cancelDrain also lifts the cordon of one that has ended.
func cancelDrain(ctx context.Context, api client.Client, drain *v1alpha1.NodeDrain, progress *Progress) error {
	if err := markCancelled(ctx, api, drain); err != nil {
		return err
	}
	node := &corev1.Node{}
	err := followDrain(ctx, api, drain, func() {})
	if err == nil {
		err = wait.PollUntilContextTimeout(ctx, pollInterval, pickupTimeout, true, func(ctx context.Context) (bool, error) {
			node = &corev1.Node{}
			err := api.Get(ctx, client.ObjectKey{Name: drain.Spec.NodeName}, node)
			return !strings.Contains(node.Annotations[v1alpha1.AnnotationCordoned], string(drain.UID)), client.IgnoreNotFound(err)
		})
	}
	if err != nil {
		return fmt.Errorf("stopped watching (%w), but the cancellation stands", err)
	}
	cordon := "is not cordoned"
	if node.Spec.Unschedulable {
		cordon = "stays cordoned, by someone else or for another drain"
	}
	progress.line(fmt.Sprintf("%s Node %s %s, and NodeDrain %s remains as a record.", printable(drain.Status.Message), drain.Spec.NodeName, cordon, drain.Name))
	return nil
}
