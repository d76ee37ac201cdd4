package admission

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"slices"
	"strings"
	"time"

	admissionv1 "k8s.io/api/admission/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"
	webhook "sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/controller/eviction"
	"drover.dev/drover/controller/migration"
	"drover.dev/drover/controller/preflight"
)

// Evictions turns evictions into migrations.
type Evictions struct {
	// API reads from the API server, and Cache from memory.
	API      client.Client
	Cache    client.Reader
	Cluster  func(context.Context) (preflight.Cluster, error)
	Settings eviction.Settings
}

// Handle implements admission.Handler. It fails open on an error that would be the same next
// time. Any other may pass, and the evicter will be back, so it must not cost a pod.
func (e *Evictions) Handle(ctx context.Context, request webhook.Request) webhook.Response {
	verdict, err := e.judge(ctx, request)
	if err != nil {
		log.FromContext(ctx).Error(err, "Cannot move a pod that is evicted", "pod", request.Namespace+"/"+request.Name)
		if Lasting(err) {
			return webhook.Allowed("").WithWarnings("Drover cannot move the pod: " + err.Error())
		}
		verdict = eviction.Verdict{Answer: eviction.Retry, Message: "Drover cannot move the pod just now: " + err.Error()}
	}
	status := &metav1.Status{Code: http.StatusTooManyRequests, Reason: metav1.StatusReasonTooManyRequests, Message: verdict.Message}
	switch verdict.Answer {
	case eviction.Proceed:
		if verdict.Message != "" {
			return webhook.Allowed("").WithWarnings(strings.Join(strings.Fields(verdict.Message), " "))
		}
		return webhook.Allowed("")
	case eviction.Gone:
		status.Code, status.Reason = http.StatusNotFound, metav1.StatusReasonNotFound
	}
	return webhook.Response{AdmissionResponse: admissionv1.AdmissionResponse{Result: status}}
}

// Lasting reports whether an error would be the same next time.
func Lasting(err error) bool {
	return apierrors.IsForbidden(err) || apierrors.IsInvalid(err) || apierrors.IsBadRequest(err) || apierrors.IsNotFound(err) || meta.IsNoMatchError(err)
}

func (e *Evictions) judge(ctx context.Context, request webhook.Request) (eviction.Verdict, error) {
	var asked policyv1.Eviction
	if err := json.Unmarshal(request.Object.Raw, &asked); err != nil {
		return eviction.Verdict{}, apierrors.NewBadRequest(err.Error())
	}
	options := ptr.Deref(asked.DeleteOptions, metav1.DeleteOptions{})
	if ptr.Deref(request.DryRun, false) || len(options.DryRun) > 0 {
		return eviction.Verdict{}, nil
	}
	c, err := e.Observe(ctx, request.Namespace, request.Name)
	if err != nil {
		return eviction.Verdict{}, err
	}
	if only := options.Preconditions; only != nil && only.UID != nil && c.Pod != nil && *only.UID != c.Pod.UID {
		return eviction.Verdict{}, nil // The API server refuses it.
	}

	seen := sets.New(c.Name)
	for bequest := c.Bequest(); bequest != nil && !seen.Has(bequest.Status.TargetPod); bequest = c.Bequest() {
		seen.Insert(bequest.Status.TargetPod)
		if c, err = e.Observe(ctx, request.Namespace, bequest.Status.TargetPod); err != nil || !c.Inherits(bequest) {
			return eviction.Verdict{}, err
		}
	}

	c.Requester, c.ByDescheduler = request.UserInfo.Username, asked.Annotations["requested-by"] == "sigs.k8s.io/descheduler"
	verdict := eviction.Judge(c)
	if c.Name != request.Name && c.Pod != nil && verdict.Answer == eviction.Proceed {
		verdict.Answer, verdict.Message = eviction.Retry, "the pod is now called "+c.Name+", and that one is being evicted. "+verdict.Message
		return verdict, e.evictHeir(ctx, c.Pod, options)
	}
	return verdict, e.Write(ctx, verdict)
}

// evictHeir does what the API server would have done, had the evicter known that pod's name.
func (e *Evictions) evictHeir(ctx context.Context, pod *corev1.Pod, options metav1.DeleteOptions) error {
	options.Preconditions = metav1.NewUIDPreconditions(string(pod.UID))
	return e.API.SubResource("eviction").Create(ctx, pod, &policyv1.Eviction{ObjectMeta: metav1.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name}, DeleteOptions: &options})
}

// Write does what must come before a verdict's answer.
func (e *Evictions) Write(ctx context.Context, verdict eviction.Verdict) (err error) {
	if pod := verdict.Mark; pod != nil {
		marked := pod.DeepCopy()
		metav1.SetMetaDataAnnotation(&marked.ObjectMeta, v1alpha1.AnnotationEvictsInBackground, "")
		// A refusal is no reason to let the eviction through.
		if err := e.API.Patch(ctx, marked, client.MergeFrom(pod)); err != nil {
			log.FromContext(ctx).Error(err, "Cannot annotate a pod for the descheduler", "pod", client.ObjectKeyFromObject(pod))
		}
	}
	if verdict.Create != nil {
		err = client.IgnoreAlreadyExists(e.API.Create(ctx, verdict.Create))
	}
	if m := verdict.Annotate; m != nil {
		annotated := m.DeepCopy()
		for key, value := range verdict.Annotations {
			metav1.SetMetaDataAnnotation(&annotated.ObjectMeta, key, value)
		}
		err = client.IgnoreNotFound(e.API.Patch(ctx, annotated, client.MergeFrom(m)))
	}
	return err
}

// Observe returns the case of the named pod, but for who asks.
func (e *Evictions) Observe(ctx context.Context, namespace, name string) (c eviction.Case, err error) {
	c = eviction.Case{Settings: e.Settings, Now: time.Now(), Namespace: namespace, Name: name}
	// The pod comes first: whatever migration made it is then in the lists.
	pod := &corev1.Pod{}
	if err := e.API.Get(ctx, client.ObjectKey{Namespace: namespace, Name: name}, pod); err == nil {
		policy, err := migration.PolicyOf(ctx, e.API, pod)
		if c.Pod = policy.Govern(pod); err != nil {
			return c, err
		}
	} else if !apierrors.IsNotFound(err) {
		return c, err
	}
	var named, unfinished, arrived, all v1alpha1.PodMigrationList
	var drains v1alpha1.NodeDrainList
	c.Queue.Cluster, err = e.Cluster(ctx)
	err = errors.Join(err,
		e.API.List(ctx, &unfinished, client.InNamespace(namespace), client.HasLabels{v1alpha1.LabelUnfinished}),
		e.API.List(ctx, &named, client.InNamespace(namespace), client.MatchingFields{v1alpha1.FieldPodName: name}),
		e.Cache.List(ctx, &all, client.UnsafeDisableDeepCopy),
		e.Cache.List(ctx, &drains, client.UnsafeDisableDeepCopy))
	if metav1.HasAnnotation(pod.ObjectMeta, v1alpha1.AnnotationOrigin) && pod.Spec.NodeName != "" {
		err = errors.Join(err, e.API.List(ctx, &arrived, client.InNamespace(namespace), client.MatchingFields{v1alpha1.FieldTargetNode: pod.Spec.NodeName}))
	}
	c.Migrations, c.Queue.All, c.Queue.Now = slices.Concat(named.Items, unfinished.Items, arrived.Items), all.Items, c.Now
	if node := c.Queue.Cluster.Nodes[pod.Spec.NodeName]; node != nil {
		c.NodeEnd = eviction.NodeEnd(node, drains.Items, c.Now)
	}
	return c, err
}
