package harness

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/test/guests/subject/report"
)

const SubjectPort = 8080

// SubjectPod returns a pod on node1 and the Drover runtime that runs the subject.
func SubjectPod(name string, args ...string) *corev1.Pod {
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"app": name}},
		Spec: corev1.PodSpec{
			NodeName:         Node1.Name,
			RuntimeClassName: new(v1alpha1.RuntimeClass),
			Containers:       []corev1.Container{{Name: "main", Image: SubjectImage, Args: args}},
		},
	}
}

// TemplateOf returns the pod as a template, for the scheduler to place.
func TemplateOf(pod *corev1.Pod) corev1.PodTemplateSpec {
	template := corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: pod.Labels, Annotations: pod.Annotations}, Spec: pod.Spec}
	template.Spec.NodeName = ""
	verifyMemory(&template.ObjectMeta)
	return template
}

// verifyMemory also covers the moves that a test does not make itself.
func verifyMemory(pod *metav1.ObjectMeta) {
	metav1.SetMetaDataAnnotation(pod, v1alpha1.AnnotationVerifyMemory, "true")
}

func DeploymentOf(pod *corev1.Pod, replicas int32) *appsv1.Deployment {
	return &appsv1.Deployment{
		ObjectMeta: metav1.ObjectMeta{Name: pod.Name},
		Spec:       appsv1.DeploymentSpec{Replicas: &replicas, Selector: &metav1.LabelSelector{MatchLabels: pod.Labels}, Template: TemplateOf(pod)},
	}
}

func HTTPHit(name string) *corev1.HTTPGetAction {
	return &corev1.HTTPGetAction{Path: "/hit/" + name, Port: intstr.FromInt(SubjectPort)}
}

func Script(text string) *corev1.ExecAction {
	return &corev1.ExecAction{Command: []string{"sh", "-ec", text}}
}

// EverySecond returns a probe that a single failure fails.
func EverySecond(handler corev1.ProbeHandler) *corev1.Probe {
	return &corev1.Probe{ProbeHandler: handler, PeriodSeconds: 1, TimeoutSeconds: 10, FailureThreshold: 1}
}

// Mount gives the pod a volume, at the path /NAME of all its containers.
func Mount(pod *corev1.Pod, name string, source corev1.VolumeSource) {
	pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: name, VolumeSource: source})
	for _, containers := range [][]corev1.Container{pod.Spec.InitContainers, pod.Spec.Containers} {
		for i := range containers {
			containers[i].VolumeMounts = append(containers[i].VolumeMounts, corev1.VolumeMount{Name: name, MountPath: "/" + name})
		}
	}
}

func Ready(pod *corev1.Pod) bool {
	return pod.DeletionTimestamp == nil && slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
	})
}

func Restarts(pod *corev1.Pod) (count int32) {
	for _, status := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		count += status.RestartCount
	}
	return count
}

// Start creates a pod and waits until it is ready.
func (s *Space) Start(pod *corev1.Pod) *corev1.Pod {
	s.Helper()
	s.Create(pod)
	return Await(s, pod, "ready", Ready)
}

// Pod waits until the named pod is ready.
func (s *Space) Pod(name string) *corev1.Pod {
	s.Helper()
	return Await(s, &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: s.Namespace, Name: name}}, "ready", Ready)
}

func (s *Space) Pods() []corev1.Pod {
	s.Helper()
	var pods corev1.PodList
	require.NoError(s, API.List(s.Context(), &pods, client.InNamespace(s.Namespace)))
	return pods.Items
}

// AwaitPods waits until the namespace has exactly that many pods, all ready.
func (s *Space) AwaitPods(count int) (pods []corev1.Pod) {
	s.Helper()
	Eventually(s.T, func() error {
		pods = s.Pods()
		return Expect(len(pods) == count && !slices.ContainsFunc(pods, func(pod corev1.Pod) bool { return !Ready(&pod) }),
			"there are %d pods, not %d ready ones", len(pods), count)
	})
	return pods
}

// AwaitNoPods also works while the test cleans up.
func (s *Space) AwaitNoPods() {
	s.Helper()
	Eventually(s.T, func() error {
		var pods corev1.PodList
		err := API.List(context.Background(), &pods, client.InNamespace(s.Namespace))
		return errors.Join(err, Expect(len(pods.Items) == 0, "%d pods are left", len(pods.Items)))
	})
}

// NewConnections is a client on node3 that opens a connection for each request.
var NewConnections = &http.Client{Timeout: 30 * time.Second, Transport: &http.Transport{
	DisableKeepAlives: true,
	DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
		return Node3.DialContext(ctx, network, address)
	},
}}

func Request(ctx context.Context, method, address, path string) (string, error) {
	return RequestWith(ctx, NewConnections, method, address, path)
}

func RequestWith(ctx context.Context, client *http.Client, method, address, path string) (string, error) {
	req, err := http.NewRequestWithContext(ctx, method, "http://"+address+path, nil)
	if err != nil {
		return "", err
	}
	response, err := client.Do(req)
	if err != nil {
		return "", err
	}
	defer func() { _ = response.Body.Close() }()
	body, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s: %s", response.Status, body)
	}
	return strings.TrimSpace(string(body)), err
}

func AddressOf(pod *corev1.Pod, port int) string {
	return net.JoinHostPort(pod.Status.PodIP, fmt.Sprint(port))
}

// Get waits until the subject at the address answers.
func (s *Space) Get(address, path string) (body string) {
	s.Helper()
	Eventually(s.T, func() (err error) {
		body, err = Request(s.Context(), http.MethodGet, address, path)
		return err
	})
	return body
}

// StateAt asks a subject for its state, and requires its memory to be sound.
func (s *Space) StateAt(address string) (state report.State) {
	s.Helper()
	require.NoError(s, json.Unmarshal([]byte(s.Get(address, "/state")), &state))
	require.Empty(s, state.Corrupt)
	return state
}

func (s *Space) State(pod *corev1.Pod) report.State {
	s.Helper()
	return s.StateAt(AddressOf(pod, SubjectPort))
}

// RequireSame requires the subject at the address to be the one that gave the
// earlier state, with all its threads at work.
func (s *Space) RequireSame(address string, before report.State) report.State {
	s.Helper()
	first := s.StateAt(address)
	require.Equal(s, before.Instance, first.Instance, "the program was restarted")
	assert.Equal(s, before.Hostname, first.Hostname)
	assert.False(s, first.Confined, "a thread has not got its CPUs back")
	Eventually(s.T, func() error {
		for thread, writes := range s.StateAt(address).Writes {
			if writes <= first.Writes[thread] || first.Writes[thread] < before.Writes[thread] {
				return fmt.Errorf("thread %d has made %d, %d and %d writes", thread, before.Writes[thread], first.Writes[thread], writes)
			}
		}
		return nil
	})
	return first
}

// Expose returns the address of a Service for the pods with that app label, once it answers.
func (s *Space) Expose(app string) string {
	s.Helper()
	service := &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Name: app},
		Spec:       corev1.ServiceSpec{Selector: map[string]string{"app": app}, Ports: []corev1.ServicePort{{Port: SubjectPort}}},
	}
	s.Create(service)
	address := net.JoinHostPort(service.Spec.ClusterIP, fmt.Sprint(SubjectPort))
	s.AwaitListener(address)
	return address
}

func (s *Space) AwaitListener(address string) {
	s.Helper()
	Eventually(s.T, func() error {
		ctx, cancel := context.WithTimeout(s.Context(), 2*PollInterval)
		defer cancel()
		conn, err := Node3.DialContext(ctx, "tcp", address)
		if err != nil {
			return err
		}
		return conn.Close()
	})
}

// KeepAsking makes one request after another until stop is called, which returns
// the answers and the errors.
func (s *Space) KeepAsking(method, address, path string) (stop func() ([]string, []error)) {
	var answers []string
	var errs []error
	stopping, cancel := context.WithCancel(s.Context())
	var asking sync.WaitGroup
	asking.Go(func() {
		for tick := time.Tick(20 * time.Millisecond); stopping.Err() == nil; <-tick {
			if answer, err := Request(s.Context(), method, address, path); err != nil {
				errs = append(errs, fmt.Errorf("at %s: %w", time.Now().Format(time.StampMilli), err))
			} else {
				answers = append(answers, answer)
			}
		}
	})
	return func() ([]string, []error) {
		cancel()
		asking.Wait()
		return answers, errs
	}
}

// DialSubject opens a connection that the subject has accepted.
func (s *Space) DialSubject(pod *corev1.Pod) net.Conn {
	s.Helper()
	conn, err := Node3.DialContext(s.Context(), "tcp", AddressOf(pod, SubjectPort))
	require.NoError(s, err)
	s.Cleanup(func() { _ = conn.Close() })
	s.AskOver(conn)
	return conn
}

// AskOver returns the instance of the subject at the other end.
func (s *Space) AskOver(conn net.Conn) string {
	s.Helper()
	require.NoError(s, conn.SetDeadline(time.Now().Add(Patience)))
	_, err := io.WriteString(conn, "GET /hit/client HTTP/1.1\r\nHost: subject\r\n\r\n")
	require.NoError(s, err)
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	require.NoError(s, err)
	defer func() { _ = response.Body.Close() }()
	body, err := io.ReadAll(response.Body)
	require.NoError(s, err)
	return string(body)
}

func StockPodOn(name string, node *cluster.Machine) *corev1.Pod {
	pod := SubjectPod(name)
	pod.Spec.NodeName, pod.Spec.RuntimeClassName = node.Name, nil
	return pod
}

func (s *Space) Serve(pod *corev1.Pod, port int32) (*corev1.Pod, string) {
	s.Helper()
	service := &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Name: pod.Name},
		Spec:       corev1.ServiceSpec{Selector: pod.Labels, Ports: []corev1.ServicePort{{Port: port}}},
	}
	s.Create(service)
	pod = s.Start(pod)
	s.AwaitListener(net.JoinHostPort(service.Spec.ClusterIP, fmt.Sprint(port)))
	return pod, service.Spec.ClusterIP
}

func (s *Space) Evict(name string, options ...metav1.DeleteOptions) error {
	object := metav1.ObjectMeta{Namespace: s.Namespace, Name: name}
	eviction := &policyv1.Eviction{ObjectMeta: object}
	if len(options) > 0 {
		eviction.DeleteOptions = &options[0]
	}
	return API.SubResource("eviction").Create(s.Context(), &corev1.Pod{ObjectMeta: object}, eviction)
}

// PodOf waits until exactly one pod has that app label, and is ready.
func (s *Space) PodOf(app string) (pod *corev1.Pod) {
	s.Helper()
	Eventually(s.T, func() error {
		pods := slices.DeleteFunc(s.Pods(), func(pod corev1.Pod) bool { return pod.Labels["app"] != app })
		if len(pods) == 1 {
			pod = &pods[0]
		}
		return Expect(len(pods) == 1 && Ready(pod), "%s has %d pods, not one that is ready", app, len(pods))
	})
	return pod
}

// ForEngine puts a pod on the engine's runtime, and asks for the engine that is no default.
func ForEngine(engine v1alpha1.Engine, pod *corev1.Pod) *corev1.Pod {
	if pod.Spec.RuntimeClassName = nil; engine == v1alpha1.EngineCRIU {
		pod.Spec.RuntimeClassName = new(v1alpha1.RuntimeClass)
	} else if engine == v1alpha1.EngineKubelet {
		metav1.SetMetaDataAnnotation(&pod.ObjectMeta, v1alpha1.AnnotationEngine, string(engine))
	}
	return pod
}

// EachEngine gives test ForEngine for each.
func EachEngine(t *testing.T, test func(*testing.T, v1alpha1.Engine, func(*corev1.Pod) *corev1.Pod)) {
	for _, engine := range []v1alpha1.Engine{v1alpha1.EngineCRIU, v1alpha1.EngineRunc, v1alpha1.EngineKubelet} {
		t.Run(string(engine), func(t *testing.T) {
			test(t, engine, func(pod *corev1.Pod) *corev1.Pod { return ForEngine(engine, pod) })
		})
	}
}

func OwnerReferenceTo(pod *corev1.Pod) metav1.OwnerReference {
	return metav1.OwnerReference{APIVersion: "v1", Kind: "Pod", Name: pod.Name, UID: pod.UID}
}
